"""What a network costs, at two FLOPs for each multiply-add."""

from torch import nn


def linear_flops(*modules: nn.Module) -> float:
    """Return the cost of passing one row through each linear layer of the modules."""
    layers = (layer for module in modules for layer in module.modules() if isinstance(layer, nn.Linear))
    return sum(2.0 * layer.weight.numel() for layer in layers)
