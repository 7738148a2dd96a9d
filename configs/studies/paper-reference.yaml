# DreamSim is never downloaded. Unzip its checkpoint into ./dreamsim, as docs/verifiers.md describes.
title: Search towards a reference image
description: FlexAR-3B on DreamBench++. The prior sees the prompt, and DreamSim compares with the reference.
base:
  world: flexar-3b
  prompts: dreambench++
  verifier: {name: dreamsim, model: ./dreamsim}
  extra_verifiers: {dino: dino, clip: clip}
grid:
  algorithm:
    best-of-n: {config: paper-best-of-n, budget: [1, 16, 1000]}
    beam:
      config: paper-beam
      budget: [128, 512, 4000]
      env:
        schedule: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16,
          17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31, 32]
  seed: [0, 1, 2]
