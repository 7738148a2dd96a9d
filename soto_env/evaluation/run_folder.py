"""The folder that an evaluation writes, and its reader.

run.json             `Manifest`: what was asked for, and with what. Written once.
results.jsonl        A `Result` a line, added as tasks finish and put in order at the end.
images/00007.png     Each answer's image, named by `Result.index`. Further samples are 00007-1.png and so on.
trees/00007.json.gz  Each search's candidates.
summary.json         A `Summary`, written at the end.
"""

import gzip
import json
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, NonNegativeInt, ValidationError

from soto_env.errors import SotoError
from soto_env.evaluation.batches import Key
from soto_env.evaluation.summary import Summary, summarize
from soto_env.files import user_path
from soto_env.geneval import record_from_json
from soto_env.protocols import Feedback
from soto_env.questions import questions_from_json
from soto_env.search import Answer, Node
from soto_env.search.budgets import Reason
from soto_env.settings import Settings
from soto_env.tasks import Task

if TYPE_CHECKING:
    import pandas

# Version 1 lacks `samples` and the fields of `Result` that have defaults. Its unit of budget leaves out the prior.
FORMAT_VERSION = 2
MANIFEST, RESULTS, SUMMARY, IMAGES, TREES = "run.json", "results.jsonl", "summary.json", "images", "trees"


class Manifest(Settings):
    """What decides a run's results.

    Attributes:
        config: The run's config, which `soto_agents.run_config.EvalConfig.parse` reads.
        resolved: The settings of the `world`, `env`, `agent` and `verifier`, with their defaults filled in.
        tasks: How many results the run has once it is finished: one for each sample of each task.
        tasks_sha256: A digest of the tasks' positions, prompts, records and reference images.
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
    """The answer of one search.

    Attributes:
        index: The task's position in the whole prompt list, from 0 and before any limit.
        sample: Which of the task's samples it is, from 0.
        tag: Its GenEval task or other category, if it has one.
        score: The verifier's score of the answer, which the evaluator has checked.
        claimed_score: The agent's figure, if it differed.
        feedback: The verifier's feedback on parts of the task, if it gives any.
        correct: None without a judge, or if the task has neither a record nor questions.
        lenient: The verdict under GenEval's own rules, if the judge is stricter than they are.
        judge_score: The judge's grade from 0 to 1, if it gives one.
        reason: Why the judge found it wrong.
        spent: The search's cost, in units of budget, as the ledger counted it.
        seconds: The task's even share of its batch's search time. Loading, judging and saving are left out.
        stopped: What ended the search early, if anything did.
        seed: The seed under which `tokens` decode to the image, and `actions` replay.
        image: A path relative to the run's folder.
        extra_scores: The image's score under each of the config's `extra_verifiers`.
        record: The GenEval record, less the prompt.
        questions: The task's questions and answers, in GenEval 2's format.
        reference: The path of the reference image.
    """

    index: NonNegativeInt
    sample: NonNegativeInt = 0
    prompt: str
    tag: str | None
    tokens: tuple[int, ...]
    score: float
    claimed_score: float | None = None
    feedback: tuple[Feedback, ...] = ()
    correct: bool | None
    lenient: bool | None = None
    judge_score: float | None = None
    reason: str | None
    spent: float
    seconds: float
    stopped: Reason | None = None
    seed: int
    actions: tuple[int, ...]
    image: Annotated[str, Field(pattern=rf"^{IMAGES}/\d+(-\d+)?\.png$")]  # A run from elsewhere names no other file.
    extra_scores: dict[str, float]
    record: dict[str, Any] | None
    questions: list[list[str]] = []  # noqa: RUF012
    reference: Path | None

    @property
    def key(self) -> Key:
        return self.index, self.sample

    @property
    def task(self) -> Task:
        record = record_from_json(self.record) if self.record else None
        questions = questions_from_json(self.questions) if self.questions else ()
        return Task(self.prompt, record, self.reference, questions=questions)


@dataclass(frozen=True)
class Run:
    """A run's folder, finished or not. Reading it loads no model and changes nothing."""

    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: str | Path) -> "Run":
        """Open a folder that `soto eval` wrote."""
        path = user_path(folder) / MANIFEST
        if not path.is_file():
            raise SotoError(f"{folder} is not a run: it has no {MANIFEST}.")
        try:
            stored = json.loads(path.read_bytes())
            if (version := stored["format_version"]) in range(1, FORMAT_VERSION + 1):
                stored["config"] = {"samples": 1} | stored["config"]
                return cls(user_path(folder), Manifest.parse(stored))
        except (ValueError, KeyError, TypeError) as error:
            raise SotoError(f"{path} is damaged: {error}") from error
        raise SotoError(f"{path} has format version {version!r:.20}; this release reads 1 to {FORMAT_VERSION}.")

    @property
    def samples(self) -> int:
        """How many answers each task gets."""
        return self.manifest.config["samples"]

    def results(self) -> Iterator[Result]:
        """Yield the results, one at a time. They are in order of `index` and `sample` once the run is finished."""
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
        """Summarize the tasks finished so far. The run is finished if `images` equals `manifest.tasks`."""
        return summarize(self.results())

    def to_pandas(self) -> "pandas.DataFrame":
        """Return a row for each result, with a column for each field and one for each extra verifier, `by NAME`.

        `image` is a path that opens from the working directory. A missing verdict is `pandas.NA`.
        """
        import pandas

        rows = [
            result.model_dump()
            | {"image": str(self.folder / result.image)}
            | {f"by {name}": score for name, score in result.extra_scores.items()}
            for result in sorted(self.results(), key=lambda result: result.key)
        ]
        frame = pandas.DataFrame(rows, columns=list(rows[0] if rows else Result.model_fields))
        types = {"correct": "boolean", "lenient": "boolean", "judge_score": float, "claimed_score": float}
        return frame.drop(columns="extra_scores").astype(types)

    def answer(self, result: Result) -> Answer:
        """Return a result with its search tree as `trace`. `Simulator.draw` gives the image of any node."""
        path = self.folder / tree_path(result.key)
        try:
            stored = json.loads(gzip.decompress(path.read_bytes()))
            trace = tuple(Node(parent, seed, tuple(tokens), *rest) for parent, seed, tokens, *rest in stored["nodes"])
            settings = stored["settings"]
        except (OSError, EOFError, zlib.error, ValueError, KeyError, TypeError) as error:
            raise SotoError(f"Cannot read the search tree {path}: {error}") from error
        found = result.model_dump(include={"tokens", "score", "spent", "seed", "actions", "stopped"})
        return Answer(result.task, settings=settings, trace=trace, **found)


def key_name(key: Key, digits: int = 0) -> str:
    """Name a result: `7` for the first sample of task 7, and `7-1` for the next."""
    index, sample = key
    return str(index).zfill(digits) + (f"-{sample}" if sample else "")


def image_path(key: Key) -> str:
    return f"{IMAGES}/{key_name(key, 5)}.png"


def tree_path(key: Key) -> str:
    return f"{TREES}/{key_name(key, 5)}.json.gz"


def pack_tree(answer: Answer) -> bytes:
    """Return the contents of a tree's file."""
    nodes = [(n.parent, n.seed, n.tokens, n.length, n.score, n.kept, n.finished) for n in answer.trace]
    text = json.dumps({"settings": answer.settings, "nodes": nodes}, separators=(",", ":"), default=str)
    return gzip.compress(text.encode(), mtime=0)
