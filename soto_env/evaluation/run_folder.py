"""The folder that an evaluation writes, and its reader.

run.json             `Manifest`: what was asked for, and with what. Written once.
results.jsonl        A `Result` a line, added as tasks finish and put in order at the end.
images/00007.png     Each answer's image, named by `Result.index`.
trees/00007.json.gz  Each search's candidates.
summary.json         A `Summary`, written at the end.
"""

import gzip
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field, NonNegativeInt, ValidationError

from soto_env.errors import SotoError
from soto_env.evaluation.summary import Summary, summarize
from soto_env.geneval import record_from_json
from soto_env.search import Answer, Node
from soto_env.settings import Settings
from soto_env.tasks import Task

FORMAT_VERSION = 1
MANIFEST, RESULTS, SUMMARY, IMAGES, TREES = "run.json", "results.jsonl", "summary.json", "images", "trees"


class Manifest(Settings):
    """What decides a run's results.

    Attributes:
        config: The run's config, which `soto_agents.run_config.EvalConfig.parse` reads.
        resolved: The settings of the `world`, `env`, `agent` and `verifier`, with their defaults filled in.
        tasks: How many tasks the run has once it is finished.
        tasks_sha256: A digest of their positions, prompts, records and reference images.
        judge: What judged the images, in words, or None.
        models: A fingerprint of each network's weights.
        packages: The versions of Python and the main packages.
    """

    format_version: int = FORMAT_VERSION
    config: dict[str, Any]
    resolved: dict[str, Any]
    tasks: int
    tasks_sha256: str
    judge: str | None = None
    models: dict[str, str] = {}  # noqa: RUF012 (pydantic copies defaults)
    packages: dict[str, str] = {}  # noqa: RUF012


class Result(Settings):
    """One task's answer.

    Attributes:
        index: The task's position in the whole prompt list, from 0 and before any limit.
        tag: Its GenEval task or other category, if it has one.
        correct: None without a judge or a record.
        reason: Why the judge found it wrong.
        spent: The search's cost, in units of budget.
        seconds: The task's even share of its batch's search time. Loading, judging and saving are left out.
        seed: The seed that replays `actions`.
        image: A path relative to the run's folder.
        extra_scores: The image's score under each of the config's `extra_verifiers`.
        record: The GenEval record, less the prompt.
        reference: The path of the reference image.
    """

    index: NonNegativeInt
    prompt: str
    tag: str | None
    tokens: tuple[int, ...]
    score: float
    correct: bool | None
    reason: str | None
    spent: float
    seconds: float
    seed: int
    actions: tuple[int, ...]
    image: Annotated[str, Field(pattern=rf"^{IMAGES}/\d+\.png$")]  # A run from elsewhere names no other file.
    extra_scores: dict[str, float]
    record: dict[str, Any] | None
    reference: Path | None

    @property
    def task(self) -> Task:
        return Task(self.prompt, record_from_json(self.record) if self.record else None, self.reference)


@dataclass(frozen=True)
class Run:
    """A run's folder, finished or not. Reading it loads no model and changes nothing."""

    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: str | Path) -> "Run":
        """Open a folder that `soto eval` wrote."""
        path = Path(folder) / MANIFEST
        if not path.is_file():
            raise SotoError(f"{folder} is not a run: it has no {MANIFEST}.")
        try:
            stored = json.loads(path.read_bytes())
            if (version := stored["format_version"]) == FORMAT_VERSION:
                return cls(Path(folder), Manifest.parse(stored))
        except (ValueError, KeyError, TypeError) as error:
            raise SotoError(f"{path} is damaged: {error}") from error
        raise SotoError(f"{path} has format version {version!r:.20}; this release reads version {FORMAT_VERSION}.")

    def results(self) -> Iterator[Result]:
        """Yield the finished tasks, one at a time. They are in order of `index` once the run is finished."""
        return (result for _, result in self.lines())

    def lines(self) -> Iterator[tuple[bytes, Result]]:
        """Yield each line of results.jsonl with its meaning, less a last line that is only half written."""
        path = self.folder / RESULTS
        if not path.exists():
            return
        with path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    if line.endswith(b"\n"):
                        yield line, Result.model_validate_json(line)
                except ValidationError as error:
                    raise SotoError(f"{path}, line {number} is damaged. Delete it, and its task is redone.") from error

    def summary(self) -> Summary:
        """Summarize the tasks finished so far. The run is finished if `prompts` equals `manifest.tasks`."""
        return summarize(self.results())

    def answer(self, result: Result) -> Answer:
        """Return a result with its search tree as `trace`. `Simulator.draw` gives the image of any node."""
        path = self.folder / tree_path(result.index)
        try:
            stored = json.loads(gzip.decompress(path.read_bytes()))
            trace = tuple(Node(parent, seed, tuple(tokens), *rest) for parent, seed, tokens, *rest in stored["nodes"])
            settings = stored["settings"]
        except (OSError, EOFError, zlib.error, ValueError, KeyError, TypeError) as error:
            raise SotoError(f"Cannot read the search tree {path}: {error}") from error
        return Answer(
            result.task, result.tokens, result.score, result.spent, result.seed, result.actions, settings, trace
        )


def image_path(index: int) -> str:
    return f"{IMAGES}/{index:05d}.png"


def tree_path(index: int) -> str:
    return f"{TREES}/{index:05d}.json.gz"


def pack_tree(answer: Answer) -> bytes:
    """Return the contents of a tree's file."""
    nodes = [(node.parent, node.seed, node.tokens, node.length, node.score, node.kept) for node in answer.trace]
    text = json.dumps({"settings": answer.settings, "nodes": nodes}, separators=(",", ":"), default=str)
    return gzip.compress(text.encode(), mtime=0)
