# Each search grows with the budget up to the paper's size, which the last budget allows.
title: Ordered against grid tokens
description: FlexAR-3B against GridAR-3B on GenEval's prompts, searched with ImageReward.
base: {prompts: geneval, verifier: image-reward}
grid:
  tokens:
    ordered: {world: flexar-3b}
    grid: {world: gridar-3b, env: {schedule: linear}}
  algorithm:
    best-of-n: {config: paper-best-of-n, budget: [1, 4, 16, 1000]}
    beam: {config: paper-beam}
    lookahead: {config: paper-lookahead}
  budget: [1, 32, 128, 1000]
  seed: [0, 1, 2]
