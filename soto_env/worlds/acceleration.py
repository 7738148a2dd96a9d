"""The options with which the released worlds run faster on a GPU."""

import torch

from soto_env.models.devices import GraphRecorder
from soto_env.models.flexar.stepping import Stepper
from soto_env.models.flextok.decoder import Decoder, compile_block, run_block
from soto_env.settings import Settings


class PriorAcceleration(Settings):
    """On other devices these do nothing.

    Attributes:
        cuda_graphs: Replay each token step as one launch.
        compile_prior: Compile the token step.
    """

    cuda_graphs: bool = False
    compile_prior: bool = False

    def accelerate_prior(self, stepper: Stepper, device: torch.device) -> None:
        if device.type == "cuda":
            stepper.accelerate(GraphRecorder(device) if self.cuda_graphs else None, self.compile_prior)


class Acceleration(PriorAcceleration):
    """With `compile_decoder`, FlexTok's block is compiled."""

    compile_decoder: bool = False

    def accelerate_decoder(self, decoder: Decoder, device: torch.device) -> None:
        decoder.run_block = compile_block() if device.type == "cuda" and self.compile_decoder else run_block
