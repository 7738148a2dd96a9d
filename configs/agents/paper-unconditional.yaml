# The paper's search under the unconditional prior, for worlds of at least 32 tokens: 99,840 candidates.
agent: beam
budget: 110000
settings: {width: 5, children: 640}
env:
  prior: unconditional
  schedule: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16,
    17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31, 32]
  temperature: 1.0
  top_k: 0
  top_p: 0.0
  coverage: 1.0
