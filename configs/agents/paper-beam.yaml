# The paper's beam search: 410 candidates over 256 tokens. The budget is a ceiling that lets it run at this size.
agent: beam
budget: 1000
settings: {width: 5, children: 10}
env:
  schedule: geometric
  branch_at: last
  temperature: 1.0
  top_k: 0
  top_p: 0.0
