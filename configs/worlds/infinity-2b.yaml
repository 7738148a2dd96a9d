# The settings of the paper's code. A token is one scale, and `quality.guidance` is the transformer's.
family: infinity
options: {model: FoundationVision/Infinity, transformer: infinity_2b_reg.pth, vae: infinity_vae_d32reg.pth}
verifier: image-reward
prompts: sprites-train
quality: {steps: 1, guidance: 3.0, apg: false}
micro_batch: 4
max_rows: 8
env:
  prior: uniform
  schedule: [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13]
agents:
  lookahead: {lookahead: null, rollout: sampled}
