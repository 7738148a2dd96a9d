"""Prompt sets, the runner and its outputs."""
