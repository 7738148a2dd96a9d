title: Verifiers against each other
description: Beam search in sprites under each verifier, with every answer scored by both and by the judge.
base:
  world: sprites
  agent: beam
  prompts: sprites-hard
  limit: 32
  extra_verifiers: {sprites: sprites}
score_likelihood: true
grid:
  search by:
    no search: {agent: direct, budget: 1}
    sprites: {verifier: sprites}
    likelihood: {verifier: likelihood}
    both by rank: {verifier: rank(sprites + likelihood)}
  budget: [8, 32]
  seed: [0, 1, 2]
