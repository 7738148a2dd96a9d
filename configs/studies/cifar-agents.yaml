# About 40,000 samples of work: a day on a CPU. Use --limit, or --set seed=0, for a first look.
title: Search in a pretrained diffusion model
description: The untrained agents in ddpm-cifar, by CLIP's score and by SigLIP as the judge.
base: {world: ddpm-cifar, prompts: cifar-test}
grid:
  search:
    direct: {agent: direct, budget: 1}
    best-of-n: {agent: best-of-n, budget: [4, 16, 64]}
    beam: {agent: beam, budget: [4, 16]}
    lookahead: {agent: lookahead, budget: [4, 16]}
    halving: {agent: halving, budget: [4, 16]}
  seed: [0, 1, 2]
