"""Times this package beside the paper's code. Run `python -m benchmarks` from the repository's root."""
