# The paper's beam search. The budget is a ceiling that lets it run at this size.
# The schedule is the world's, which for each released model is the paper's.
agent: beam
budget: 1000
settings: {width: 5, children: 10}
env:
  branch_at: last
  temperature: 1.0
  top_k: 0
  top_p: 0.0
  coverage: 1.0
worlds:
  janus: {env: {branch_at: first}}  # Its siblings sample the whole step apart.
  sprites: {env: {schedule: geometric}}
  sprites-grid: {env: {schedule: linear}}
