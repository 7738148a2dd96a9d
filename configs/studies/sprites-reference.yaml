# Downloads DINOv2-small, which takes most of the time.
title: Search towards a reference image
description: The prior sees the prompt, and DINOv2 compares with a reference that sprites drew under another seed.
references: {world: sprites, agent: best-of-n, budget: 16, seed: 1000, prompts: sprites-test, limit: 4}
base:
  world: sprites
  extra_verifiers: {dino: dino, sprites: sprites}
grid:
  search:
    beam by the prompt: {agent: beam, verifier: sprites}
    best-of-n by the reference: {agent: best-of-n, verifier: dino}
    beam by the reference: {agent: beam, verifier: dino}
  budget: [1, 8, 32]
  seed: [0, 1, 2]
