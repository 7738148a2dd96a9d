family: sprites
verifier: sprites
agent: [learned, beam]
prompts: sprites-train
quality: {steps: 4, guidance: 1.0, apg: false}
micro_batch: 64
cuda_dtype: float32
env:
  schedule: geometric
# Tuned on the three- and four-object prompts of sprites-train.
agents:
  direct: {env: {guidance: 2}}
  best-of-n: {env: {temperature: 0.7}}
  beam: {env: {schedule: [2, 4, 5, 6, 16], temperature: 0.7}}
  lookahead: {lookahead: 2, env: {schedule: [2, 4, 5, 16], temperature: 0.7}}
  halving: {taper: 0.15, finalists: 0.06, env: {schedule: [4, 5, 6, 7, 16], temperature: 0.7}}
  smc: {preview: {steps: 1}, env: {schedule: [4, 6, 16], temperature: 0.7}}
  mcts: {preview: {steps: 1}, env: {schedule: [2, 4, 5, 6, 7, 16], temperature: 0.7}}
  revise: {preview: {steps: 1}, steps: 2, taper: 0.3, env: {schedule: [4, 8, 16], temperature: 0.7, coverage: 0.98}}
