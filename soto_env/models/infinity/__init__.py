"""Infinity (Han et al. 2025): a transformer that predicts the bits of an image, one scale after another."""
