# LlamaGen-XL's first stage, at 256 pixels, sampled as its authors do.
base: llamagen-c2i
options:
  model: peizesun/llamagen_t2i
  prior: t2i_XL_stage1_256.pt
  tokenizer: vq_ds16_t2i.pt
  network: {width: 1280, depth: 36, heads: 20, text_width: 2048}
prompts: sprites-train
max_rows: 128
env: {guidance: 7.5, top_k: 1000}
