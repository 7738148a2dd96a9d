"""The `grounded` verifier: a zero-shot detector under GenEval's rules."""
