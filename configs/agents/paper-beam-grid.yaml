# The paper's beam search over grid tokens: eight equal steps, which are 32 tokens each in GridAR.
agent: beam
budget: 1000
settings: {width: 5, children: 10}
env:
  schedule: linear
  branch_at: last
  temperature: 1.0
  top_k: 0
  top_p: 0.0
  coverage: 1.0
worlds:
  janus: {env: {schedule: [64, 128, 192, 256, 320, 384, 448, 512, 576], branch_at: first}}
