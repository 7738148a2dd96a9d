"""FlexAR, the autoregressive prior."""

from soto_env.models.flexar.config import FlexARConfig, Norm
from soto_env.models.flexar.network import FlexAR

__all__ = ["FlexAR", "FlexARConfig", "Norm"]
