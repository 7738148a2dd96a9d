family: sprites
options: {models: sprites-grid}
verifier: sprites
prompts: sprites-train
quality: {steps: 4, guidance: 1.0, apg: false}
micro_batch: 64
cuda_dtype: float32
env:
  schedule: linear
