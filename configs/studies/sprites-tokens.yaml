title: Ordered against grid tokens
description: Each search algorithm in both sprites worlds, as the budget grows. Agents take their world's settings.
base: {prompts: sprites-test, limit: 30}
grid:
  tokens:
    ordered: {world: sprites}
    grid: {world: sprites-grid}
  agent: [best-of-n, beam, lookahead]
  budget: [1, 4, 16, 64]
  seed: [0, 1, 2]
