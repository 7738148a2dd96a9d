"""The sizes of the models and of the work."""

from dataclasses import dataclass, field, replace
from typing import Any

PROMPT = "a photo of a red car left of a blue dog"
PRIOR_ROWS = 5
PRIOR_GUIDANCE = 3.0
FLOW_GUIDANCE = 7.5
GEOMETRIC = (1, 2, 4, 8, 16, 32, 64, 128, 256)


@dataclass(frozen=True)
class Search:
    """`best-of-n` draws `width` samples. The others keep `width` beams of `children` each, and look `ahead`."""

    agent: str
    width: int
    children: int = 1
    ahead: int = 0
    schedule: tuple[int, ...] = GEOMETRIC
    steps: int = 20

    def __str__(self) -> str:
        size = f"best-of-{self.width}" if self.agent == "best-of-n" else f"{self.agent} {self.width} x {self.children}"
        lengths = "1, 2, 4 … 256" if self.schedule == GEOMETRIC else ", ".join(map(str, self.schedule))
        return f"{size.capitalize()} at {lengths} tokens, {self.steps} flow steps"


PAPER = (Search("beam", 5, 10), Search("lookahead", 5, 10, ahead=8), Search("best-of-n", 50, schedule=(256,)))


@dataclass(frozen=True)
class Shapes:
    """The models. FlexTok's decoder and FlexAR are 64 times as wide as they are deep, as released.

    Attributes:
        side: Patches along an image's side.
        length: Tokens in a sequence.
        t5: Changes to Flan-T5-XL's sizes. Likewise `vae`, and ImageReward's `vision` and `text`.
    """

    decoder_depth: int
    prior_depth: int
    side: int = 16
    length: int = 256
    levels: tuple[int, ...] = (8, 8, 8, 5, 5, 5)
    t5: dict[str, Any] = field(default_factory=dict)
    vae: dict[str, Any] = field(default_factory=dict)
    vision: dict[str, Any] = field(default_factory=dict)
    text: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Preset:
    """The defaults are the paper's settings.

    Attributes:
        rounds: How often each side does each piece of work, in turns. Its best time counts.
        flow_steps: Those of the flow's own rows.
        short: The prefix lengths of one batch of short prefixes.
        decoded: Images for the VAE, and for the flow at full length.
        scored: Images for ImageReward.
        probes: If not 0, the reference's full-length sequences are timed at only this many positions.
    """

    title: str
    shapes: Shapes
    rounds: int = 2
    flow_steps: int = 20
    short: tuple[int, ...] = GEOMETRIC[:6] * 8
    decoded: int = 50
    scored: int = 50
    probes: int = 0
    searches: tuple[Search, ...] = PAPER


_NO_T5 = {"num_layers": 1, "num_heads": 1, "d_ff": 64}
_CPU = Preset(
    "FlexTok d12_d12, FlexAR-113M",
    Shapes(12, 12, t5=_NO_T5),
    rounds=1,
    flow_steps=1,
    short=GEOMETRIC[:6],
    decoded=2,
    scored=8,
    probes=4,
    searches=(
        Search("beam", 2, 2, schedule=(2, 8), steps=2),
        Search("lookahead", 1, 2, ahead=8, schedule=(2, 8), steps=2),
        Search("best-of-n", 2, schedule=(32,), steps=2),
    ),
)
_TINY = Shapes(
    decoder_depth=2,
    prior_depth=1,
    side=2,
    length=48,
    levels=(4, 4, 4, 2, 2, 2),
    t5=_NO_T5 | {"d_model": 32},
    vae={"block_out_channels": (8, 8), "layers_per_block": 1, "norm_num_groups": 4},
    vision={"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4},
    text={"encoder_hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1},
)
PRESETS = {
    "full": Preset("FlexTok d18_d28, FlexAR-3B", Shapes(28, 36)),
    "cpu": _CPU,
    "tiny": replace(_CPU, title="Toy models, only to try the set-up", shapes=_TINY, scored=2),
}
