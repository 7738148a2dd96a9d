title: How well a prefix's score predicts the final score in a diffusion model
description: Independent samples of ddpm-cifar, each scored by CLIP at several lengths.
base: {world: ddpm-cifar, agent: best-of-n, budget: 16, prompts: cifar-test}
prefix_lengths: [1, 3, 5, 7, 9, 11, 13, 15]
grid:
  seed: [0, 1, 2]
