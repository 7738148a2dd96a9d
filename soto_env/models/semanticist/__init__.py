"""Semanticist (Wen et al. 2025): ordered continuous tokens, a prior with a flow head, and a diffusion decoder."""
