"""Verifiers: tensors in, scores out.

A verifier's name stands for a subclass of `VerifierOptions`, whose fields are its options and whose `load` builds it.
`spec.BUILT_IN` gives the module and class of each built-in name, and other packages add theirs as entry points in the
group `soto_env.verifiers`. Checking a spec imports that module, so it leaves heavy imports to `load`.
"""

from soto_env.verifiers.spec import (
    VerifierOptions,
    describe_verifier,
    load_verifier,
    parse_verifier,
    verifier_names,
)

__all__ = [
    "VerifierOptions",
    "describe_verifier",
    "load_verifier",
    "parse_verifier",
    "verifier_names",
]
