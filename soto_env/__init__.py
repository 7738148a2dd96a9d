"""Test-time search over image tokens as a Gymnasium environment."""
