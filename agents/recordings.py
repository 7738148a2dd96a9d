"""The scored nodes of searches, stored so that networks can learn from them with no model loaded.

A recording is a folder of safetensors files, one for each batch of tasks. To append is to add a file.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Literal, Self

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from soto_agents.policy_files import Objective, WorldStamp
from soto_env.errors import SotoError
from soto_env.files import write_whole
from soto_env.search import Simulator
from soto_env.settings import Settings

FORMAT_VERSION = 2
PATTERN = "[!.]*.safetensors"  # Hidden files are drafts, or a Mac's notes about the others.
HALF_PRECISION = ("text", "embeddings", "samples")


class Source(Settings):
    """What gave the tokens and scores their meaning.

    Attributes:
        noise_levels: For each step of a diffusion world, the weights of the clean sample and of unit noise in its
            noisy sample, and the standard deviation of the noise that its token adds.
    """

    format_version: Literal[1, 2] = 2
    world: WorldStamp
    objective: Objective
    noise_levels: tuple[tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat], ...] = ()

    @classmethod
    def of(cls, simulator: Simulator, prompt: str) -> Self:
        levels = getattr(getattr(simulator.world.detokenizer, "schedule", None), "noise_levels", torch.empty(0))
        world, objective = WorldStamp.of(simulator, prompt), Objective.of(simulator).with_weights(simulator)
        return cls(world=world, objective=objective, noise_levels=tuple(levels.tolist()))

    def check(self, other: "Source", name: Path) -> None:
        """Refuse to mix `name`, which is from this source, with the `other`."""
        self.world.check(other.world, f"The recording {name}")
        if difference := self.objective.difference(other.objective):
            raise SotoError(f"The recording {name} was made with {difference}.")


@dataclass(frozen=True)
class Nodes:
    """B scored prefixes of T tasks. Version 1 of the format has none of the optional fields.

    Attributes:
        prompts: [T, E], the tasks' pooled embeddings.
        owners: [B], each node's task.
        tokens: [B, N], with 0 past each length.
        lengths: [B].
        scores: [B], as the agent saw them.
        ids: [U], the distinct tokens, rising. A diffusion world's are left out.
        features: [U, F], their features.
        text: [T, M, E'], the text encoder's vector for each token of each prompt, and then zeros.
        text_lengths: [T], how many of those are real.
        relabelled: [B], whether the node was drawn for another task and only scored against this one.
        goals: [T, D], a dual encoder's embeddings of the tasks.
        embeddings: [B, D], its embeddings of the nodes' images.
        samples: [B, C, H, W], a diffusion model's predictions of the clean sample, shrunk by `shrink`.
    """

    prompts: Tensor
    owners: Tensor
    tokens: Tensor
    lengths: Tensor
    scores: Tensor
    ids: Tensor
    features: Tensor
    text: Tensor | None = None
    text_lengths: Tensor | None = None
    relabelled: Tensor | None = None
    goals: Tensor | None = None
    embeddings: Tensor | None = None
    samples: Tensor | None = None

    def tensors(self) -> dict[str, Tensor]:
        """Return the fields that are set."""
        return {name: value for name, value in vars(self).items() if value is not None}

    def to(self, device: torch.device) -> "Nodes":
        return Nodes(**{name: value.to(device) for name, value in self.tensors().items()})


def write_nodes(folder: Path, source: Source, nodes: Nodes, name: str | None = None) -> None:
    """Add a file to a recording. By default it is named by its hash, so a repeat adds nothing."""

    def narrowed(field: str, value: Tensor) -> Tensor:
        return value.half() if field in HALF_PRECISION else value.int() if value.dtype == torch.long else value

    tensors = {field: narrowed(field, value).cpu().contiguous() for field, value in nodes.tensors().items()}
    data = save(tensors, {"source": source.model_dump_json()})
    write_whole(folder / f"{name or hashlib.sha256(data).hexdigest()[:24]}.safetensors", [data])


def check_recording(folder: Path, source: Source) -> None:
    """Refuse a folder that holds nodes from another world, verifier or prior."""
    if first := next(folder.glob(PATTERN), None):
        _read(first)[0].check(source, folder)


def digest_recordings(folders: Sequence[Path]) -> str:
    """Hash the names and sizes of recordings' files, which tells whether any was added or removed."""
    files = [(path.name, path.stat().st_size) for folder in folders for path in sorted(folder.glob(PATTERN))]
    return hashlib.sha256(json.dumps(files).encode()).hexdigest()


def read_recordings(folders: Sequence[Path]) -> tuple[Source, Nodes]:
    """Read recordings of one world, verifier and prior as one. An optional field is kept if every file has it."""
    paths = []
    for folder in folders:
        if not (found := sorted(folder.glob(PATTERN))):
            raise SotoError(f"{folder} is not a recording: a folder of .safetensors files, as --record writes.")
        paths += found
    sources, batches = zip(*map(_read, paths), strict=True)
    newest = max(sources, key=lambda source: source.format_version)
    for source, path in dict(zip(map(Source.model_dump_json, sources), paths, strict=True)).items():
        Source.model_validate_json(source).check(newest, path)

    columns = {field.name: [getattr(batch, field.name) for batch in batches] for field in fields(Nodes)}
    columns = {name: parts for name, parts in columns.items() if all(part is not None for part in parts)}
    if texts := columns.get("text"):
        longest = max(text.shape[1] for text in texts)
        columns["text"] = [F.pad(text, (0, 0, 0, longest - text.shape[1])) for text in texts]
    for name in (name for name, parts in columns.items() if len({part.shape[1:] for part in parts}) > 1):
        raise SotoError(f"The files of {', '.join(map(str, folders))} disagree on the size of their {name}.")
    joined = {name: torch.cat(parts) for name, parts in columns.items()}
    starts = torch.tensor([0, *(len(batch.prompts) for batch in batches[:-1])]).cumsum(0)
    joined["owners"] += starts.repeat_interleave(torch.tensor([len(batch.owners) for batch in batches]))
    ids, places = joined["ids"].unique(return_inverse=True)
    features = torch.empty(len(ids), newest.world.token_features).index_copy(0, places, joined["features"])
    return newest, Nodes(**joined | {"ids": ids, "features": features})


def _read(path: Path) -> tuple[Source, Nodes]:
    try:
        with safe_open(path, "pt") as file:
            values = json.loads(file.metadata()["source"])
            if (version := values["format_version"]) not in (1, FORMAT_VERSION):
                raise SotoError(f"its format version is {version!r:.20}, and this package reads 1 and 2.")
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if version == 1:
            values["objective"] = {"verifier": json.loads(values.pop("verifier"))}
        widened = {name: value.long() if value.dtype == torch.int32 else value for name, value in tensors.items()}
        source, nodes = Source.parse(values), Nodes(**widened)
        if not _suits(nodes, source):
            raise SotoError("its tensors do not fit each other or their world.")
        return source, replace(nodes, relabelled=tensors.get("relabelled", torch.zeros(len(nodes.scores))).bool())
    except (SafetensorError, ValueError, KeyError, TypeError, IndexError) as error:
        raise SotoError(f"Cannot read {path} as part of a recording: {error}") from error


def _suits(nodes: Nodes, source: Source) -> bool:
    world, tensors = source.world, nodes.tensors()
    rows, tasks, ids = len(nodes.scores), len(nodes.prompts), len(nodes.ids)
    shapes = {
        "prompts": (tasks, world.prompt_features),
        "tokens": (rows, world.max_length),
        "ids": (ids,),
        "features": (ids, world.token_features),
    }
    ends = {"owners": tasks, "tokens": world.vocab_size, "lengths": world.max_length + 1, "ids": world.vocab_size}
    if source.format_version > 1:
        _, longest, size = tensors["text"].shape
        shapes |= {"text": (tasks, longest, size), "text_lengths": (tasks,)}
        ends["text_lengths"] = longest + 1
    if "goals" in tensors:
        size = tensors["embeddings"].shape[-1]
        shapes |= {"goals": (tasks, size), "embeddings": (rows, size)}
    if source.noise_levels:
        shapes["samples"] = (rows, *(tensors["samples"].shape[axis] for axis in (1, 2, 3)))
    return (
        len(source.noise_levels) in (0, world.max_length)
        and all(value.shape == shapes.get(name, (rows,)) and value.isfinite().all() for name, value in tensors.items())
        and all(tensors[name].dtype == torch.long for name in ends)
        and all(((tensors[name] >= 0) & (tensors[name] < end)).all() for name, end in ends.items())
    )
