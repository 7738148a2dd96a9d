"""LlamaGen (Sun et al. 2024): a Llama over the grid of a VQGAN, for classes or text."""
