# LlamaGen-L at 256 pixels, sampled as its authors do. A prompt is an ImageNet class, by name or index.
family: llamagen
options: {model: FoundationVision/LlamaGen, prior: c2i_L_256.pt, tokenizer: vq_ds16_c2i.pt}
verifier: image-reward
prompts: ["1", "207", "340", "779", "954", "980"]  # Goldfish, golden retriever, zebra, school bus, banana, volcano.
quality: {steps: 1, guidance: 1.0, apg: false}
micro_batch: 16
max_rows: 256
env: {schedule: linear, branch_at: first, guidance: 4.0, top_k: 2000}
agents:
  lookahead: {lookahead: null, rollout: sampled}
