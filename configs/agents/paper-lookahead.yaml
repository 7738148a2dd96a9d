# The paper's lookahead search. The budget is a ceiling that lets it run at this size.
# The schedule is the world's, which for each released model is the paper's.
agent: lookahead
budget: 1000
settings: {width: 5, children: 10, lookahead: 8, rollout: greedy}
env:
  branch_at: last
  temperature: 1.0
  top_k: 0
  top_p: 0.0
  coverage: 1.0
worlds:
  infinity: {settings: {lookahead: null, rollout: sampled}}
  janus:  # Its siblings sample the whole step apart, and then sample on to the end.
    settings: {lookahead: null, rollout: sampled}
    env: {branch_at: first}
  sprites: {env: {schedule: geometric}}
  sprites-grid: {env: {schedule: linear}}
