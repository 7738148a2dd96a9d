"""The token step of FlexAR and Janus: one more position for each row of a cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from soto_env.models.devices import GraphRecorder, attention_backends, compile_graph
from soto_env.models.flexar.decoding import Chunk, Feed, Step, TextAttention
from soto_env.models.kv_cache import FlexARCache

STEPS_BEFORE_FIXING = 2  # Recording costs a few steps, which a cache that is forked at every token never repays.
FIXED_POSITIONS = 64  # A fixed step attends over a multiple of this, so it serves that many tokens.
FIXED_ROWS = 256  # Larger batches keep the GPU busy as they are.


@dataclass
class _Run:
    """What consecutive steps have in common while a cache is extended without a fork."""

    text: list[TextAttention]
    count: int = 0
    step: Step | None = None
    replay: Callable[[Tensor], Tensor] | None = None


class Stepper:
    """Feeds positions to a network. After `accelerate`, a run of steps without a fork has fixed shapes.

    Args:
        trunk: Maps the inputs [B, G, D] of a step to its outputs [B, G, D].
        text: Returns the cross-attention of each guidance branch, given the rows' encoded prompts.
    """

    def __init__(
        self,
        trunk: Callable[[Tensor, Feed], Tensor],
        text: Callable[[Sequence[Any], int], list[TextAttention]] = lambda prompts, branches: [],
    ) -> None:
        self.trunk, self._text = trunk, text
        self._runs: WeakKeyDictionary[FlexARCache, _Run] = WeakKeyDictionary()
        self.accelerate(None)

    def accelerate(self, recorder: GraphRecorder | None, compile: bool = False, **options: Any) -> None:
        """Have runs of steps replay a CUDA graph, use the trunk compiled with `options`, or both."""
        self._recorder = recorder
        self._compiled = compile_graph(self.trunk, dynamic=True, **options) if compile else None

    def __call__(self, cache: FlexARCache, x: Tensor, hidden: Callable[[Tensor], Tensor]) -> FlexARCache:
        """Return the longer cache. `hidden` picks what it keeps of the trunk's outputs."""
        run = self._runs.pop(cache, None) or _Run(self._text(cache.prompts.tolist(), x.shape[1]))
        store, slots = cache.claim()
        run.count += 1
        with attention_backends(x):
            if run.step and run.replay and run.step.move_to(store, slots, cache.positions):
                output = run.replay(x)
            elif (self._recorder or self._compiled) and run.count > STEPS_BEFORE_FIXING and len(x) <= FIXED_ROWS:
                store.reserve((int(cache.positions.max()) // FIXED_POSITIONS + 1) * FIXED_POSITIONS)
                run.step = Step(store, slots, cache.positions, run.text, fixed=True)
                run.replay = self._fix(run.step, x)
                output = run.replay(x)
            else:
                output = self.trunk(x, Step(store, slots, cache.positions, run.text))
        result = cache.extended(hidden(output), store, slots, 1)
        self._runs[result] = run
        return result

    def many(self, cache: FlexARCache, x: Tensor, hidden: Callable[[Tensor], Tensor]) -> tuple[FlexARCache, Tensor]:
        """Feed L positions [B, L, G, D] in one pass. Return the longer cache, and `hidden` after each [B, L, ...]."""
        rows, count, branches = x.shape[:3]
        store, slots = cache.claim(count)
        text = self._text(cache.prompts.repeat(count).tolist(), branches)
        with attention_backends(x):
            output = self.trunk(x.flatten(0, 1), Chunk(store, slots, cache.positions, count, text))
        states = hidden(output).unflatten(0, (rows, count))
        return cache.extended(states[:, -1].clone(), store, slots, count), states

    def _fix(self, step: Step, example: Tensor) -> Callable[[Tensor], Tensor]:
        def work(x: Tensor) -> Tensor:
            return (self._compiled or self.trunk)(x.contiguous(), step)

        return self._recorder.record(work, example) if self._recorder else work
