"""FlexAR, the autoregressive prior."""
