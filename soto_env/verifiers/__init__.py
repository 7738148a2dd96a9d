"""Verifiers: tensors in, scores out."""
