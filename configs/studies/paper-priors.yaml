# At the paper's size, the last two decode 99,840 candidates for each prompt. Start with --limit.
title: Conditional, unconditional and uniform priors
description: Beam search over FlexTok's tokens on GenEval's prompts, with ImageReward.
base: {world: flexar-3b, prompts: geneval, verifier: image-reward}
grid:
  prior:
    conditional: {config: paper-beam, budget: [1, 32, 128, 1000]}
    unconditional: {config: paper-unconditional}
    uniform: {config: paper-uniform}
  budget: [1, 1000, 10000, 110000]
  seed: [0, 1, 2]
