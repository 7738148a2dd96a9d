# One-D-Piece-S: a TiTok of 256 tokens, any prefix of which decodes.
base: titok-l32
options:
  model: turing-motors/One-D-Piece-S-256
  network: {width: 512, depth: 8, heads: 8, length: 256, ordered: true}
