title: How well a prefix's score predicts the final score
description: Independent samples in both sprites worlds, each scored at several lengths.
base: {agent: best-of-n, settings: {samples: 32}, budget: 64, prompts: sprites-test, limit: 12}
prefix_lengths: [1, 2, 4, 8, 12, 16]
grid:
  tokens:
    ordered: {world: sprites}
    grid: {world: sprites-grid}
  seed: [0, 1, 2]
