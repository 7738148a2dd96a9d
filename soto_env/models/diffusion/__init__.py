"""Diffusion models as ordered tokens, after denoising diffusion codebook models (Ohayon et al., 2025)."""
