family: sprites
options: {models: sprites-grid}
verifier: sprites
prompts: sprites-train
quality: {steps: 4, guidance: 2.0, apg: false}
micro_batch: 64
cuda_dtype: float32
# Tuned on the one- and two-object prompts of sprites-train.
env:
  schedule: [4, 8, 12, 16]
  guidance: 3.0
  temperature: 0.8
agents:
  beam: {env: {schedule: [8, 16]}}
  lookahead: {lookahead: null, env: {schedule: [4, 16]}}
  halving: {env: {schedule: [12, 16]}}
