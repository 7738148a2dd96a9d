"""Run an agent on tasks, and have the world's judge mark the answers."""

import io
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from soto_env.errors import SotoError
from soto_env.evaluation.batches import Batch, Key
from soto_env.evaluation.provenance import fingerprints
from soto_env.evaluation.rescoring import check_answer, rescore
from soto_env.evaluation.run_folder import Result, image_path, pack_tree
from soto_env.evaluation.run_writer import Finished
from soto_env.geneval import record_to_json
from soto_env.isolation import isolated
from soto_env.prompts.sets import tag_of
from soto_env.protocols import ChecksTasks, Judge, Verdict
from soto_env.questions import questions_to_json
from soto_env.search import Agent, Answer, Simulator, Stop, run_search
from soto_env.search.display import to_pictures
from soto_env.search.scoring import Scorer
from soto_env.tasks import Task, check_each


@dataclass(frozen=True)
class Loaded:
    """What an evaluator has loaded, as `Manifest` records it."""

    judge: str | None
    models: dict[str, str]


class Evaluator:
    """Searches, judges and scores batches of tasks in one process."""

    def __init__(
        self,
        agent: Agent,
        simulator: Simulator,
        budget: float,
        extra_verifiers: Mapping[str, Any] | None = None,
        stop: Stop | None = None,
    ) -> None:
        self.agent, self.simulator, self.budget, self.stop = agent, simulator, budget, stop
        self._extra_verifiers = extra_verifiers or {}
        self._extras: dict[str, Scorer] = {}

    @isolated
    def load(self, tasks: Sequence[Task]) -> Loaded:
        """Check that every task can be searched, scored and judged, and load the models. Call it before `run`."""
        simulator, world = self.simulator, self.simulator.world
        for spec in self._extra_verifiers.values():  # Before any verifier is downloaded.
            world.check_verifier(spec, check_each(tasks, world.prepare))
        prepared = simulator.prepare(tasks)
        verifier = world.verifier(simulator.keywords["verifier"])
        self._scorer = Scorer(verifier, simulator.device)
        for name, spec in self._extra_verifiers.items():
            self._extras[name] = scorer = Scorer(world.verifier(spec), simulator.device)
            if not all(hasattr(member, "score") for member in scorer.members):
                raise SotoError(f"The extra verifier {name!r} scores tokens, but must score the final image.")
            scorer.check(prepared)
        judges = self._judges(prepared)
        for judge, rows in judges:
            if isinstance(judge, ChecksTasks):
                check_each((prepared[row] for row in rows), judge.check)
        _ = simulator.costs  # This loads the rest, which must not count as search time.
        parts = {
            "detokenizer": world.detokenizer,
            "prior": None if simulator.settings.prior == "uniform" else world.prior,
            "verifier": verifier,
            "judge": judges[0][0] if len(judges) == 1 else [judge for judge, _ in judges],
            "extra_verifiers": {name: scorer.members for name, scorer in self._extras.items()},
            "agent": self.agent,
        }
        labels = sorted(getattr(judge, "label", "the world's own") for judge, _ in judges)
        return Loaded("; ".join(labels) or None, fingerprints(parts))

    @isolated
    def run(self, batch: Batch) -> list[Finished]:
        """Search the tasks together, under the enforced budget."""
        simulator, started = self.simulator, time.perf_counter()
        answers = run_search(self.agent.search, simulator, batch.tasks.values(), self.budget, batch.seed, self.stop)
        seconds = (time.perf_counter() - started) / len(batch.tasks)
        keys, size = batch.keys, simulator.micro_batch
        parts = (slice(start, start + size) for start in range(0, len(keys), size))
        return [finished for part in parts for finished in self._finish(keys[part], answers[part], seconds)]

    def _finish(self, keys: Sequence[Key], answers: Sequence[Answer], seconds: float) -> Iterator[Finished]:
        tasks = self.simulator.prepare(answer.task for answer in answers)
        for answer in answers:
            check_answer(self.simulator, answer)
        images = draw_answers(self.simulator, answers)
        verdicts, checked = self._judge(images, tasks), rescore(self.simulator, self._scorer, answers, images)
        pictures = to_pictures(images)
        unused = images.new_zeros(len(tasks))  # Only verifiers of tokens read log-probabilities and lengths.
        extras = {
            name: scorer.total(scorer(images, tasks, unused, unused), tasks).tolist()
            for name, scorer in self._extras.items()
        }
        for row, (key, answer, task) in enumerate(zip(keys, answers, tasks, strict=True)):
            verdict, (score, feedback), png = verdicts.get(row), checked[row], io.BytesIO()
            pictures[row].save(png, "png")
            result = Result(
                prompt=answer.task.prompt,
                tokens=answer.tokens,
                score=score,
                claimed_score=None if score == answer.score else answer.score,
                feedback=feedback,
                spent=answer.spent,
                stopped=answer.stopped,
                seed=answer.seed,
                actions=answer.actions,
                index=key[0],
                sample=key[1],
                tag=tag_of(answer.task) or tag_of(task),
                correct=verdict.correct if verdict else None,
                lenient=verdict.lenient if verdict else None,
                judge_score=verdict.score if verdict else None,
                reason=verdict.reason if verdict else None,
                seconds=seconds,
                image=image_path(key),
                extra_scores={name: scores[row] for name, scores in extras.items()},
                record=record_to_json(task.record) if task.record else None,
                questions=questions_to_json(task.questions),
                reference=task.reference,
            )
            yield Finished(result, png.getvalue(), pack_tree(answer))

    def _judge(self, images: Tensor, tasks: Sequence[Task]) -> dict[int, Verdict]:
        verdicts: dict[int, Verdict] = {}
        for judge, rows in self._judges(tasks):
            verdicts.update(zip(rows, judge.judge(images[rows], [tasks[row] for row in rows]), strict=True))
        return verdicts

    def _judges(self, tasks: Sequence[Task]) -> list[tuple[Judge, list[int]]]:
        """Return each judge that prepared tasks need, with the rows that it marks."""
        found: dict[int, tuple[Judge, list[int]]] = {}
        for row, task in enumerate(tasks):
            if (judge := self.simulator.world.judge_for(task)) is not None:
                found.setdefault(id(judge), (judge, []))[1].append(row)
        return list(found.values())


def draw_answers(simulator: Simulator, answers: Sequence[Answer]) -> Tensor:
    """Return the images [B, 3, H, W] that the answers were scored on."""
    tasks = simulator.prepare(answer.task for answer in answers)
    return simulator.draw(tasks, [answer.seed for answer in answers], [answer.tokens for answer in answers])
