"""Janus-Pro (Chen et al., 2025) in transformers' layout and classes."""

from soto_env.models.janus.prior import JanusPrior
from soto_env.models.janus.release import Janus
from soto_env.models.janus.tokenizer import JanusTokenizer

__all__ = ["Janus", "JanusPrior", "JanusTokenizer"]
