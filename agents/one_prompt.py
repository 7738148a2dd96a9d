"""The search for one prompt's image, behind both `soto search` and `soto_agents.search`."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from soto_agents.layers import assign
from soto_agents.registry import resolve_agent
from soto_agents.run_config import RunConfig
from soto_env.errors import SotoError
from soto_env.files import user_path
from soto_env.images import read_image
from soto_env.randomness import as_seeds, derive_seeds
from soto_env.search import Agent, Answer, Node, Simulator, Stop, run_search
from soto_env.search.display import enlarge, to_pictures
from soto_env.tasks import Task
from soto_env.worlds.registry import DEFAULT_WORLD

MAX_KEEP = 256
FIRST_SEED_INDEX = 2**40  # Far from the indices by which an agent derives its samples' seeds.


def search(prompt: str | Task, *, reference: str | Path | None = None, **settings: Any) -> Answer:
    """Search for a prompt's image, and return the best answer. Its `image` is a PIL image.

    Args:
        reference: The file of an image to search towards. It makes `dino` the default verifier.
        settings: Any of `world`, `verifier`, `agent`, `budget`, `until`, `seconds`, `keep`, `seed`, `device` and
            `config`, as the flags of `soto search`; the first three may be objects. Also any keyword of the env,
            such as `temperature`, and any setting of the agent, such as `width`.
    """
    given = {name: value for name, value in settings.items() if value is not None or name not in TOP}
    below = {"config": given.pop("config")} if "config" in given else {}
    task = make_task(prompt, reference)
    config = SearchConfig.parse(assign(SearchConfig, below, given)).for_tasks([task])
    return config.run(*config.build(), task)


def make_task(prompt: str | Task, reference: str | Path | None) -> Task:
    """Return the task, having checked that its reference image can be read."""
    task = prompt if isinstance(prompt, Task) else Task(prompt)
    if reference is None:
        return task
    if not (path := user_path(reference)).is_file():
        raise SotoError(f"The reference image {reference} does not exist.")
    read_image(path)
    return replace(task, reference=path)


class SearchConfig(RunConfig):
    """A search for one prompt. The world and the verifier may be objects.

    Attributes:
        keep: How many different images to return. Each comes from a search of its own, with its own seed and an
            equal share of the budget, since the finalists of one tree search share their first tokens and their noise.
    """

    world: Any = DEFAULT_WORLD
    verifier: Any = None
    keep: Annotated[int, Field(ge=1, le=MAX_KEEP)] = 1

    def build(self) -> tuple[Agent, Simulator]:
        agent, simulator = super().build()
        if self.keep > self.budget:
            raise SotoError(f"Keeping {self.keep} images takes a budget of {self.keep} or more, got {self.budget:g}.")
        return agent, simulator

    def run(self, agent: Agent, simulator: Simulator, task: Task, interrupt: bool = False) -> Answer:
        """Search with what `build` returned. With `interrupt`, Ctrl-C gives the best answer so far."""
        (prepared,) = simulator.prepare([task])
        agent, simulator = resolve_agent(agent, simulator)
        answers = list(map(_with_trace, self._searches(agent, simulator, task, interrupt)))
        # A search that was cut short has fewer answers than were asked for, but other finished images.
        kept: dict[bytes, Answer] = {}
        for answer in [*_ranked(answers), *_ranked(list(_finished(answers)) if self.keep > 1 else [])]:
            (image,) = to_pictures(enlarge(simulator.draw([prepared], [answer.seed], [answer.tokens])))
            kept.setdefault(image.tobytes(), answer.with_image(image))
            if len(kept) == self.keep:
                break
        best, *others = _ranked(list(kept.values()))
        spent = sum(answer.spent for answer in answers)
        return replace(best, spent=spent, stopped=answers[-1].stopped, others=tuple(others)).with_image(best.image)

    def _searches(self, agent: Agent, simulator: Simulator, task: Task, interrupt: bool) -> Iterator[Answer]:
        _ = simulator.costs  # This loads the models, which must not use up `seconds`.
        deadline = time.monotonic() + (self.seconds or math.inf)
        for turn in range(self.keep):
            seconds = (deadline - time.monotonic()) / (self.keep - turn)
            seed = int(derive_seeds(as_seeds([self.seed]), FIRST_SEED_INDEX + turn)) if turn else self.seed
            stop = Stop(until=self.until, seconds=self.seconds and max(seconds, 1e-9), interrupt=interrupt)
            (answer,) = run_search(agent.search, simulator, [task], self.budget / self.keep, seed, stop)
            yield answer
            if answer.stopped == "interrupt":
                return


TOP = {*SearchConfig.model_fields, "config"}


def _with_trace(answer: Answer) -> Answer:
    """Add the answer to its trace, if the agent returned one that it never had scored."""
    node = Node(-1, answer.seed, answer.tokens, len(answer.tokens), answer.score, kept=True)
    return answer if answer.line() else replace(answer, trace=(*answer.trace, node))


def _ranked(answers: Sequence[Answer]) -> list[Answer]:
    return sorted(answers, key=lambda answer: -answer.score)


def _finished(answers: Sequence[Answer]) -> Iterator[Answer]:
    for answer in answers:
        for node in (node for node in answer.trace if node.finished):
            yield replace(answer, tokens=node.tokens, score=node.score, seed=node.seed, actions=())
