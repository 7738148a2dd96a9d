"""Worlds: from names to models."""
