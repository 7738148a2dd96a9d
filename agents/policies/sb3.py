"""Our networks as policies for sb3-contrib's `MaskablePPO`."""

from typing import Any

from gymnasium import spaces
from sb3_contrib.common.maskable.policies import MaskableActorCriticPolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import Schedule
from torch import Tensor, nn

from soto_agents.policies.network import Inputs, PolicyNetwork


class NetworkPolicy(MaskableActorCriticPolicy):
    """Use it as `MaskablePPO(NetworkPolicy, env, policy_kwargs={"network": network})`; it trains `network` in place."""

    def __init__(self, *args: Any, network: PolicyNetwork, **keywords: Any) -> None:
        keywords |= {"features_extractor_class": _Outputs, "features_extractor_kwargs": {"network": network}}
        keywords["net_arch"] = []
        super().__init__(*args, **keywords)

    def _build(self, lr_schedule: Schedule) -> None:
        # The network's outputs are the logits and the value already, so the stock heads only pick columns.
        self._build_mlp_extractor()
        self.action_net, self.value_net = _Columns(slice(-1)), _Columns(slice(-1, None))  # type: ignore[assignment]
        self.optimizer = self.optimizer_class(self.parameters(), lr=lr_schedule(1), **self.optimizer_kwargs)  # type: ignore[call-arg]


class _Outputs(BaseFeaturesExtractor):
    def __init__(self, observation_space: spaces.Dict, network: PolicyNetwork) -> None:
        super().__init__(observation_space, spaces.flatdim(observation_space["action_mask"]) + 1)
        self.network = network

    def forward(self, seen: Inputs) -> Tensor:
        return self.network(seen)


class _Columns(nn.Module):
    def __init__(self, columns: slice) -> None:
        super().__init__()
        self.columns = columns

    def forward(self, outputs: Tensor) -> Tensor:
        return outputs[:, self.columns]
