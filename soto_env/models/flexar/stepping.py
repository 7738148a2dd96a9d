"""The token step of FlexAR and Janus: one more position for each row of a cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from soto_env.models.devices import GraphRecorder, attention_backends
from soto_env.models.flexar.decoding import Chunk, Feed, Step, TextAttention
from soto_env.models.kv_cache import FlexARCache

STEPS_BEFORE_RECORDING = 2  # Recording costs about two steps, which a cache that is forked at every token never repays.
RECORDED_POSITIONS = 64  # A graph attends over a multiple of this, so it serves that many steps.
RECORDED_ROWS = 256  # Larger batches keep the GPU busy without a graph.


@dataclass
class _Run:
    """What consecutive steps have in common while a cache is extended without a fork."""

    text: list[TextAttention]
    count: int = 0
    step: Step | None = None
    replay: Callable[[Tensor], Tensor] | None = None


class Stepper:
    """Feeds positions to a network. On a GPU, a run of steps without a fork replays a CUDA graph.

    Args:
        trunk: Maps the inputs [B, G, D] of a step to its outputs [B, G, D].
        text: Returns the cross-attention of each guidance branch, given the rows' encoded prompts.
    """

    def __init__(
        self,
        trunk: Callable[[Tensor, Feed], Tensor],
        text: Callable[[Sequence[Any], int], list[TextAttention]] = lambda prompts, branches: [],
        cuda_graphs: bool = False,
    ) -> None:
        self.trunk, self._text, self.cuda_graphs = trunk, text, cuda_graphs
        self._runs: WeakKeyDictionary[FlexARCache, _Run] = WeakKeyDictionary()
        self._recorder: GraphRecorder | None = None

    def __call__(self, cache: FlexARCache, x: Tensor, hidden: Callable[[Tensor], Tensor]) -> FlexARCache:
        """Return the longer cache. `hidden` picks what it keeps of the trunk's outputs."""
        run = self._runs.pop(cache, None) or _Run(self._text(cache.prompts.tolist(), x.shape[1]))
        store, slots = cache.claim()
        run.count += 1
        with attention_backends(x):
            if run.step and run.replay and run.step.move_to(store, slots, cache.positions):
                output = run.replay(x)
            elif self.cuda_graphs and x.is_cuda and run.count > STEPS_BEFORE_RECORDING and len(x) <= RECORDED_ROWS:
                store.reserve((int(cache.positions.max()) // RECORDED_POSITIONS + 1) * RECORDED_POSITIONS)
                step = run.step = Step(store, slots, cache.positions, run.text, fixed=True)
                self._recorder = self._recorder or GraphRecorder(x.device)
                run.replay = self._recorder.record(lambda x: self.trunk(x, step), x)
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
