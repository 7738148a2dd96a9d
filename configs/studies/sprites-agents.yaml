title: Every agent, against the paper's algorithms
description: All agents at budget 16 on the hard prompts, and beam at four times that.
base: {world: sprites, prompts: sprites-hard, budget: 16}
grid:
  search:
    revise: {agent: revise, budget: [8, 16]}
    beam: {agent: beam, budget: [16, 64]}
    halving: {agent: halving}
    direct: {agent: direct, budget: 1}
    best-of-n: {agent: best-of-n}
    lookahead: {agent: lookahead}
    smc: {agent: smc}
    mcts: {agent: mcts}
    learned: {agent: learned}
  seed: [0, 1, 2]
