title: Every agent, against the paper's algorithms
description: The baselines at budget 64, halving at 32, and the learned agent at 16 and below.
base: {world: sprites}
grid:
  prompts:
    hard: {prompts: sprites-hard}
    test: {prompts: sprites-test, limit: 150}
  search:
    direct: {agent: direct, budget: 1}
    best-of-n: {agent: best-of-n, budget: 64}
    beam: {agent: beam, budget: 64}
    lookahead: {agent: lookahead, budget: 64}
    halving: {agent: halving, budget: 32}
    learned: {agent: learned, budget: [6.4, 16]}
  seed: [0, 1, 2]
