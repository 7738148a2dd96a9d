# Downloads SigLIP, which takes most of the time.
title: SigLIP against the world's own verifier
description: Beam search in sprites under a verifier trained on web images, with every answer scored by both.
base:
  world: sprites
  agent: beam
  prompts: sprites-test
  limit: 6
  budget: 16
  extra_verifiers: {sprites: sprites, siglip: siglip}
score_likelihood: true
grid:
  search by:
    no search: {agent: direct, budget: 1}
    sprites: {verifier: sprites}
    siglip: {verifier: siglip}
    both by rank: {verifier: rank(sprites + siglip)}
  seed: [0, 1, 2]
