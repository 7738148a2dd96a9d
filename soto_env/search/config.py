"""The env's keywords, and the schedule that they describe."""

from collections.abc import Mapping
from itertools import pairwise
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator

from soto_env.errors import SotoError
from soto_env.protocols import Quality
from soto_env.settings import Settings, merge
from soto_env.worlds import WorldConfig

MAX_CANDIDATES = 65_536
LINEAR_STEPS = 8

Schedule = Literal["geometric", "linear", "single"] | tuple[int, ...]


class EnvSettings(Settings):
    """Every keyword of the env that is plain data. A world's YAML file may change these defaults.

    Attributes:
        prior: `unconditional` gives the prior the empty prompt; `uniform` loads no prior.
        num_candidates: K, the number of distinct tokens that an action chooses among.
        schedule: The prefix's length after each step.
        branch_at: Whether an action picks the first or the last of a step's tokens. The prior fills in the others.
        stop_action: Add action K, which ends the episode at the current prefix.
        temperature: Divides the logits. At 0 the candidates are the K likeliest tokens.
        top_k: Keep this many tokens; 0 keeps all.
        top_p: Keep the likeliest tokens until they hold this much probability; 0 and 1 keep all.
        coverage: Once the candidates drawn hold this much probability, the rest are masked; 1 masks none. Otherwise
            a prior that is sure of its next token still gives K siblings, all but one of them very unlikely.
        guidance: The prior's classifier-free guidance; 1 is none.
        quality: A full-quality decode. Keys that are left out are the world's.
        micro_batch: The most images decoded or scored at once, by default the world's.
        cache_mb: The memory for recently decoded images.
        reward: `delta` pays each change of score; `final` scores only the finished prefix.
        observe: Extra observations, each charged to the ledger.
        on_masked: A masked action plays the first candidate and is flagged in `info`, or raises.
    """

    prior: Literal["conditional", "unconditional", "uniform"] = "conditional"
    num_candidates: Annotated[int, Field(ge=1, le=MAX_CANDIDATES)] = 10
    schedule: Schedule = "geometric"
    branch_at: Literal["first", "last"] = "first"
    stop_action: bool = False
    temperature: NonNegativeFloat = 1.0
    top_k: NonNegativeInt = 0
    top_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    coverage: Annotated[float, Field(gt=0, le=1)] = 1.0
    guidance: NonNegativeFloat = 1.0
    quality: Quality = Quality()
    micro_batch: PositiveInt = 32
    cache_mb: NonNegativeFloat = 128
    reward: Literal["delta", "final"] = "delta"
    observe: tuple[Literal["pixels", "candidate_scores"], ...] = ()
    on_masked: Literal["first", "raise"] = "first"

    @classmethod
    def resolve(cls, world: WorldConfig, *layers: Mapping[str, Any], defaults: Mapping[str, Any] | None = None) -> Self:
        """Merge `defaults`, the world's settings and `layers`, key by key at every depth. Later ones win."""
        own = {"quality": world.quality, "micro_batch": world.micro_batch}
        # For these two keywords, None asks for the world's.
        given = ({k: v for k, v in layer.items() if not (v is None and k in own)} for layer in (world.env, *layers))
        return cls.parse(merge(defaults or {}, own, *given))

    @property
    def num_actions(self) -> int:
        """The size of the action space."""
        return self.num_candidates + self.stop_action

    @field_validator("schedule")
    @classmethod
    def _rises(cls, schedule: Schedule) -> Schedule:
        if isinstance(schedule, tuple) and (not schedule or any(a >= b for a, b in pairwise((0, *schedule)))):
            raise ValueError("lengths must be positive and rising")
        return schedule


def schedule_lengths(schedule: Schedule, max_length: int) -> tuple[int, ...]:
    """Return the prefix's length after each step. Every step adds a token, and only a list can end early."""
    if schedule == "geometric":
        return (*(2**i for i in range((max_length - 1).bit_length())), max_length)
    if isinstance(schedule, str):
        stride = 1 if schedule == "single" else -(-max_length // LINEAR_STEPS)
        return (*range(stride, max_length, stride), max_length)
    if schedule[-1] > max_length:
        raise SotoError(f"The schedule goes to {schedule[-1]} tokens, but this world's sequences have {max_length}.")
    return schedule
