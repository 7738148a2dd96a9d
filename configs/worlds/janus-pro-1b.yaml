# The settings of the paper's code. The decoder is one pass of a VQ-VAE, so `quality` changes nothing.
family: janus
options: {model: deepseek-community/Janus-Pro-1B}
verifier: image-reward
prompts: sprites-train
quality: {steps: 1, guidance: 1.0, apg: false}
micro_batch: 8
max_rows: 64
env:
  schedule: [64, 128, 192, 256, 320, 384, 448, 512, 576]
  branch_at: first
  guidance: 5.0
agents:
  lookahead: {lookahead: null, rollout: sampled}
