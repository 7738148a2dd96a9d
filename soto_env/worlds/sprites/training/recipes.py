"""What differs between the training of the two worlds."""

from dataclasses import dataclass

from soto_env.models.flextok.config import TrunkConfig


@dataclass(frozen=True)
class Recipe:
    """The sizes of a world's models, and how long they train.

    Attributes:
        ordered: Whether the tokens are ordered, or a grid.
        scenes: How many scenes are tokenized as training data.
    """

    ordered: bool
    encoder_steps: int = 3600
    encoder_batch: int = 128
    scenes: int = 300_000
    decoder: TrunkConfig = TrunkConfig(dim=128, depth=4, head_dim=32, mlp_ratio=3.0)  # noqa: RUF009 (it is frozen)
    flow_steps: int = 4200
    flow_batch: int = 192
    prior_width: int = 128
    prior_depth: int = 3
    prior_steps: int = 3000
    prior_batch: int = 128


RECIPES = {
    "sprites": Recipe(ordered=True),
    "sprites-grid": Recipe(ordered=False),
}
