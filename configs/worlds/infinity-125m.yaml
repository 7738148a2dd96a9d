# The small model, at 256 pixels.
base: infinity-2b
options:
  transformer: infinity_125M_256x256.pth
  vae: infinity_vae_d16.pth
  network: {width: 768, depth: 12, heads: 8, chunks: 4, scales: 7, bits: 16}
micro_batch: 16
max_rows: 128
env: {schedule: [1, 2, 3, 4, 5, 6, 7]}
