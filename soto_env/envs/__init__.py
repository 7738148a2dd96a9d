"""Gymnasium shells over the search core."""
