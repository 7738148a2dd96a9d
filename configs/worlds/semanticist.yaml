# The authors' settings. A prompt is an ImageNet class, by name or index, and `quality` is the decoder's.
family: semanticist
options:
  model: tennant/semanticist
  prior: semanticist_ar_gen_L.pkl
  tokenizer: semanticist_tok_XL.pkl
  vae: xwen99/mar-vae-kl16
verifier: image-reward
prompts: ["1", "207", "340", "779", "954", "980"]  # Goldfish, golden retriever, zebra, school bus, banana, volcano.
quality: {steps: 250, guidance: 1.0, apg: false}
micro_batch: 50
max_rows: 256
env: {prior: uniform, schedule: geometric}
