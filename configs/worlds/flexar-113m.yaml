# The paper's settings. The prior's own config names its tokenizer and its text encoder.
family: flexar
options: {prior: EPFL-VILAB/FlexAR-113M-T2I}
verifier: image-reward
prompts: sprites-train
quality: {steps: 20, guidance: 7.5, apg: true}
micro_batch: 50
max_rows: 512
env:
  schedule: geometric
  branch_at: last
  guidance: 3.0
