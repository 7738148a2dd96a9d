"""The scored nodes of searches, stored so that networks can learn from them with no model loaded.

A recording is a folder of safetensors files, one for each batch of tasks. To append is to add a file.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Literal

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from soto_agents.policy_files import WorldStamp
from soto_env.errors import SotoError
from soto_env.files import write_whole
from soto_env.search import Answer, Simulator
from soto_env.settings import Settings

FORMAT_VERSION = 1
PATTERN = "[!.]*.safetensors"  # Hidden files are drafts, or a Mac's notes about the others.


class Source(Settings):
    """What gave the tokens and scores their meaning. `verifier` is its spec, as JSON."""

    format_version: Literal[1] = 1
    world: WorldStamp
    verifier: str

    @classmethod
    def of(cls, simulator: Simulator, prompt: str) -> "Source":
        spec = simulator.keywords["verifier"] or simulator.world.config.verifier
        verifier = json.dumps(spec, sort_keys=True, default=lambda part: type(part).__name__)
        return cls(world=WorldStamp.of(simulator, prompt), verifier=verifier)

    def check(self, other: "Source", name: Path) -> None:
        """Refuse to mix `name`, which is from this source, with the `other`."""
        self.world.check(other.world, f"The recording {name}")
        if self.verifier != other.verifier:
            raise SotoError(f"The recording {name} was scored by the verifier {self.verifier}, not {other.verifier}.")


@dataclass(frozen=True)
class Nodes:
    """B scored prefixes of T tasks.

    Attributes:
        prompts: [T, E], the tasks' embeddings.
        owners: [B], each node's task.
        tokens: [B, N], with 0 past each length.
        lengths: [B].
        scores: [B], as the agent saw them.
        ids: [U], the distinct tokens, rising.
        features: [U, F], their features.
    """

    prompts: Tensor
    owners: Tensor
    tokens: Tensor
    lengths: Tensor
    scores: Tensor
    ids: Tensor
    features: Tensor


def record(folder: Path, simulator: Simulator, answers: Sequence[Answer], name: str | None = None) -> None:
    """Add the answers' traces to a recording. By default the file is named by its hash, so a repeat adds nothing."""
    source = Source.of(simulator, answers[0].task.prompt)
    folder.mkdir(parents=True, exist_ok=True)
    check_recording(folder, source)
    nodes = [(owner, node) for owner, answer in enumerate(answers) for node in answer.trace]
    size = source.world.max_length
    tokens = torch.tensor([[*node.tokens, *[0] * (size - len(node.tokens))] for _, node in nodes], dtype=torch.int32)
    ids = tokens.unique()
    batch = Nodes(
        prompts=simulator.embed_prompts([answer.task.prompt for answer in answers]).cpu(),
        owners=torch.tensor([owner for owner, _ in nodes], dtype=torch.int32),
        tokens=tokens,
        lengths=torch.tensor([len(node.tokens) for _, node in nodes], dtype=torch.int32),
        scores=torch.tensor([node.score for _, node in nodes]),
        ids=ids,
        features=simulator.token_features(ids.long().to(simulator.device)).cpu(),
    )
    data = save({key: value.contiguous() for key, value in vars(batch).items()}, {"source": source.model_dump_json()})
    path = folder / f"{name or hashlib.sha256(data).hexdigest()[:24]}.safetensors"
    write_whole(path, [data])


def check_recording(folder: Path, source: Source) -> None:
    """Refuse a folder that holds nodes from another world or verifier."""
    if first := next(folder.glob(PATTERN), None):
        _read(first)[0].check(source, folder)


def digest_recordings(folders: Sequence[Path]) -> str:
    """Hash the names and sizes of recordings' files, which tells whether any was added or removed."""
    files = [(path.name, path.stat().st_size) for folder in folders for path in sorted(folder.glob(PATTERN))]
    return hashlib.sha256(json.dumps(files).encode()).hexdigest()


def read_recordings(folders: Sequence[Path]) -> tuple[Source, Nodes]:
    """Read recordings of one world and verifier as one."""
    paths = []
    for folder in folders:
        if not (found := sorted(folder.glob(PATTERN))):
            raise SotoError(f"{folder} is not a recording: a folder of .safetensors files, as --record writes.")
        paths += found
    sources, batches = zip(*map(_read, paths), strict=True)
    for path, source in zip(paths, sources, strict=True):
        source.check(sources[0], path)

    joined = {field.name: torch.cat([getattr(batch, field.name) for batch in batches]) for field in fields(Nodes)}
    starts = torch.tensor([0, *(len(batch.prompts) for batch in batches[:-1])]).cumsum(0)
    joined["owners"] += starts.repeat_interleave(torch.tensor([len(batch.owners) for batch in batches]))
    ids, places = joined["ids"].unique(return_inverse=True)
    features = torch.empty(len(ids), sources[0].world.token_features).index_copy(0, places, joined["features"])
    return sources[0], Nodes(**joined | {"ids": ids, "features": features})


def _read(path: Path) -> tuple[Source, Nodes]:
    try:
        with safe_open(path, "pt") as file:
            values = json.loads(file.metadata()["source"])
            if (version := values["format_version"]) != FORMAT_VERSION:
                raise SotoError(f"its format version is {version!r:.20}, and this package reads {FORMAT_VERSION}.")
            tensors = {field.name: file.get_tensor(field.name) for field in fields(Nodes)}
        widened = {key: value if value.is_floating_point() else value.long() for key, value in tensors.items()}
        source, nodes = Source.parse(values), Nodes(**widened)
        if not _suits(nodes, source.world):
            raise SotoError("its tensors do not fit each other or their world.")
        return source, nodes
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        raise SotoError(f"Cannot read {path} as part of a recording: {error}") from error


def _suits(nodes: Nodes, world: WorldStamp) -> bool:
    rows, tasks, ids = len(nodes.scores), len(nodes.prompts), len(nodes.ids)
    shapes = {
        "prompts": (tasks, world.prompt_features),
        "tokens": (rows, world.max_length),
        "ids": (ids,),
        "features": (ids, world.token_features),
    }
    ends = {"owners": tasks, "tokens": world.vocab_size, "lengths": world.max_length + 1, "ids": world.vocab_size}
    tensors = vars(nodes)
    return all(
        tensor.shape == shapes.get(name, (rows,)) and tensor.isfinite().all() for name, tensor in tensors.items()
    ) and all(((tensors[name] >= 0) & (tensors[name] < end)).all() for name, end in ends.items())
