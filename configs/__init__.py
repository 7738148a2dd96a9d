"""YAML settings for worlds and agents."""
