# Every budget includes the prior's work for one sequence, whatever its size. The plot against seconds counts it.
title: Prior size against search budget
description: The paper's beam search under the four FlexAR priors on GenEval's prompts, with ImageReward.
base: {config: paper-beam, prompts: geneval, verifier: image-reward}
grid:
  world: [flexar-113m, flexar-382m, flexar-1b, flexar-3b]
  budget: [1, 32, 128, 1000]
  seed: [0, 1, 2]
