title: Conditional, unconditional and uniform priors
description: Beam search in sprites with less and less help from a prior. The uniform prior loads no prior model.
base: {world: sprites, agent: beam, prompts: sprites-test, limit: 12}
grid:
  env.prior: [conditional, unconditional, uniform]
  budget: [1, 32, 256]
  seed: [0, 1, 2]
