# The paper's best-of-50. The budget is a ceiling that lets it run at this size.
agent: best-of-n
budget: 1000
settings: {samples: 50}
env:
  temperature: 1.0
  top_k: 0
  top_p: 0.0
