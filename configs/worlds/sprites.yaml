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
  beam: {ratio: 4, env: {schedule: [4, 5, 6, 16], temperature: 0.7, coverage: 0.99}}
  lookahead: {lookahead: 1, ratio: 4, env: {schedule: [4, 5, 6, 16], temperature: 0.7, coverage: 0.99}}
  halving: {taper: 0.08, finalists: 0.03, env: {schedule: [4, 5, 6, 7, 16], temperature: 0.7, coverage: 0.99}}
  smc: {preview: {steps: 1}, pressure: 6, env: {schedule: [4, 6, 16], temperature: 0.7}}
  mcts: {preview: {steps: 1}, widening: 0.8, env: {schedule: [4, 5, 6, 16], temperature: 0.7, coverage: 0.98}}
  revise:
    preview: {steps: 1}
    steps: 2
    taper: 0.25
    greed: 5
    noise: 0.6
    env: {schedule: [4, 8, 16], temperature: 0.7, coverage: 0.98}
