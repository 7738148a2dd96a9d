"""Collects the nodes that a search scores, and adds them to a recording."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from soto_agents.recordings import Nodes, Source, check_recording, write_nodes
from soto_env.files import user_path
from soto_env.randomness import mix
from soto_env.search import Simulator, State
from soto_env.search.scoring import Scorer, Scores
from soto_env.tasks import Task

MAX_SIDE = 32  # Of a recorded diffusion sample.
MAX_TEXT_LENGTH = 64  # The most vectors recorded for one prompt.


@contextmanager
def recording(
    folder: Path, simulator: Simulator, tasks: Sequence[Task], name: str | None = None, relabel: int = 0
) -> Iterator[None]:
    """Record what `simulator` and its variants score for `tasks` within the block, as one file of `folder`.

    Each image is also scored against `relabel` of the other tasks, unless its embedding already tells those scores.
    """
    recorder, folder = _Recorder(simulator, tasks, relabel), user_path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    check_recording(folder, recorder.source)  # A folder that cannot take the nodes should not cost a search.
    earlier, simulator.ledger.on_scored = simulator.ledger.on_scored, recorder.add
    try:
        yield
    finally:
        simulator.ledger.on_scored = earlier
    if recorder.columns:
        write_nodes(folder, recorder.source, recorder.nodes(), name)


def shrink(samples: Tensor) -> Tensor:
    """Average square blocks of samples [B, C, H, W] to at most `MAX_SIDE` cells a side.

    Sums are divided by the root of their size, so unit noise stays unit noise and the noise levels still hold.
    """
    block = -(-max(samples.shape[2:]) // MAX_SIDE)
    return F.avg_pool2d(samples, block) * block


class _Recorder:
    def __init__(self, simulator: Simulator, tasks: Sequence[Task], relabel: int) -> None:
        self.simulator, self.source = simulator, Source.of(simulator, tasks[0].prompt)
        self.tasks = list(dict.fromkeys(simulator.prepare(tasks)))
        self.places = {task: place for place, task in enumerate(self.tasks)}
        self.relabel = min(relabel, len(self.tasks) - 1)
        self.columns: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, state: State, images: Tensor | None, scores: Scores) -> None:
        owners = state.lengths.new_tensor([self.places[task] for task in state.tasks])
        row = {"owners": owners, "tokens": state.tokens, "lengths": state.lengths, "scores": scores.total}
        row["relabelled"] = torch.zeros_like(state.done)
        if self.source.noise_levels and (features := self.simulator.state_features(state)) is not None:
            row["samples"] = shrink(features.chunk(2, 1)[1]).half()
        if scores.embeddings is not None:
            row["embeddings"] = scores.embeddings.half()
        rows = [row]
        if self.relabel and images is not None and scores.embeddings is None:
            scorer = Scorer(self.simulator.world.verifier(self.simulator.keywords["verifier"]), images.device)
            for turn in range(self.relabel):
                others = (owners + 1 + (mix(state.keys, 0) % 2**32 + turn) % (len(self.tasks) - 1)) % len(self.tasks)
                tasks = [self.tasks[other] for other in others.tolist()]
                total = scorer.scores(images, tasks, state.logprobs, state.lengths).total
                rows.append(row | {"owners": others, "scores": total, "relabelled": ~row["relabelled"]})
                self.simulator.ledger.flops += len(state) * scorer.flops + scorer.surcharge(tasks)
        for name, value in (item for each in rows for item in each.items()):
            self.columns[name].append(value.cpu())

    def nodes(self) -> Nodes:
        simulator, prompts = self.simulator, [task.prompt for task in self.tasks]
        columns = {name: torch.cat(parts) for name, parts in self.columns.items()}
        # A diffusion world's tokens are all distinct, and its critic learns from samples instead.
        ids = columns["tokens"][: 0 if self.source.noise_levels else None].unique()
        text, mask = (part[:, :MAX_TEXT_LENGTH] for part in simulator.encode_prompts(prompts))
        return Nodes(
            **columns,
            prompts=simulator.embed_prompts(prompts),
            ids=ids,
            features=simulator.token_features(F.pad(ids, (0, 1)).to(simulator.device))[:-1],
            text=text * mask[..., None],
            text_lengths=mask.sum(1),
            goals=simulator.embed_tasks(self.tasks),
        )
