title: How well a prefix's score predicts the final score
description: The paper's 50 samples from FlexAR-3B and GridAR-3B, each scored by ImageReward at several lengths.
base: {config: paper-best-of-n, prompts: geneval, verifier: image-reward}
prefix_lengths: [1, 2, 4, 8, 16, 32, 64, 128, 192, 256]
grid:
  tokens:
    ordered: {world: flexar-3b}
    grid: {world: gridar-3b}
  seed: [0, 1, 2]
