"""`soto train` for value networks: search, record, fit, and search again with the result."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import PositiveInt

from soto_agents.base import SearchAgent, check_budget
from soto_agents.best_of_n import BestOfN
from soto_agents.policy_files import DESCRIPTION, WEIGHTS, PolicyInfo, read_policy_info, save_policy
from soto_agents.recordings import Source, check_recording, digest_recordings, read_recordings, record
from soto_agents.training import Progress, TrainConfig, describe_inputs
from soto_agents.training.log import Log
from soto_agents.value.agent import Learned
from soto_agents.value.fitting import Fitting, fit
from soto_agents.value.network import ValueShape
from soto_env.errors import SotoError
from soto_env.prompts.sets import load_tasks
from soto_env.randomness import as_seeds, derive_seeds
from soto_env.search import Simulator
from soto_env.search.config import EnvSettings
from soto_env.settings import Settings
from soto_env.tasks import Task
from soto_env.worlds.registry import pick_device

BATCH = 64  # Tasks in one file of the recording, which is the most that an interruption loses.


class Round(Settings):
    """Searches to record before the next fit. They are best-of-N until there is a network, and then guided by it.

    Attributes:
        settings: Those of the agent that searches.
    """

    tasks: PositiveInt
    budget: float
    settings: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)


class ValueConfig(TrainConfig):
    """Trains the network of the `learned` agent.

    Attributes:
        recordings: Folders of earlier searches to start from. With no rounds, they are all it takes: no model loads.
    """

    recordings: tuple[str, ...] = ()
    rounds: tuple[Round, ...] = ()
    network: ValueShape = ValueShape()
    fitting: Fitting = Fitting()

    def run(self, folder: Path, progress: Progress | None = None) -> dict[str, Any]:
        stages: list[Round | None] = [*([None] if self.recordings else []), *self.rounds]
        if not stages:
            raise SotoError("Training a value network needs 'recordings' to learn from, or 'rounds' of searches.")
        with self.claim(folder, self._check(stages)):
            figures = read_policy_info(folder).training["stages"] if (folder / DESCRIPTION).exists() else []
            if figures and not ((folder / WEIGHTS).exists() and figures[-1].get("recordings") == self._listing()):
                figures = figures[:-1]  # Its searches are recorded, so only its fit is repeated.
            for index in range(len(figures), len(stages)):
                figures = [*figures, self._stage(folder, index, stages, figures, progress or (lambda *_: None))]
        result = {name: value for name, value in figures[-1].items() if name != "recordings"}
        return result | {"seconds": sum(stage["seconds"] for stage in figures)}

    def _listing(self) -> str:
        return digest_recordings([*map(Path, self.recordings)])

    def _check(self, stages: Sequence[Round | None]) -> dict[str, Any]:
        """Refuse now what would otherwise fail after a round of searches. Return the run's inputs."""
        EnvSettings.parse(self.env)
        as_seeds([self.seed])
        for index, stage in enumerate(stages):
            if stage:
                check_budget(stage.budget)
                (Learned if index else BestOfN).parse(stage.settings)
        if not self.rounds:
            return {}
        simulator, tasks = self._searching()
        source = Source.of(simulator, tasks[0].prompt)
        self.network.check(source.world)
        for folder in map(Path, self.recordings):
            check_recording(folder, source)
        if not self.recordings and simulator.schedule[-1] < source.world.max_length:
            raise SotoError(f"The schedule must reach {source.world.max_length} tokens, to give final scores.")
        return describe_inputs(simulator, tasks)

    def _searching(self) -> tuple[Simulator, Sequence[Task]]:
        simulator = Simulator(self.world, self.verifier, self.device, **self.env)
        tasks = load_tasks(self.prompts or simulator.world.config.prompts)
        simulator.prepare(tasks)
        return simulator, tasks

    def _stage(
        self, folder: Path, index: int, stages: Sequence[Round | None], earlier: list[Any], progress: Progress
    ) -> dict[str, Any]:
        """Record a round, fit a new network to all that has been recorded, and save it. Return its figures."""
        started, own, device = time.perf_counter(), folder / "recording", pick_device(self.device)
        if stage := stages[index]:
            agent = Learned.parse(stage.settings | {"policy": str(folder)}) if index else BestOfN.parse(stage.settings)
            self._record(agent, stage, index, own, progress)
        progress(index, len(stages), f"fit {index + 1} of {len(stages)}")
        listing = self._listing()
        source, nodes = read_recordings([*map(Path, self.recordings), *([own] if stage else [])])
        network, explained = fit(nodes, source.world, self.network, self.fitting, self.seed, device)
        figures = {"nodes": len(nodes.scores), "explained": explained, "seconds": time.perf_counter() - started}
        figures["recordings"] = listing
        training = {"config": self.model_dump(mode="json"), "stages": [*earlier, figures]}
        shape = network.shape.model_dump()
        info = PolicyInfo(kind="value", world=source.world, network=shape, env=self.env, training=training)
        save_policy(folder, info, network, torch.float16)
        Log(folder).add({"held_out/explained_variance": explained}, len(nodes.scores))
        return figures

    def _record(self, agent: SearchAgent, stage: Round, index: int, folder: Path, progress: Progress) -> None:
        simulator, tasks = self._searching()
        seed = derive_seeds(as_seeds([self.seed]), index)
        order = torch.randperm(len(tasks), generator=torch.Generator().manual_seed(int(seed))).tolist()
        size = min(BATCH, len(tasks))  # A prompt that stood twice in a batch would get the same search twice.
        for start in range(0, stage.tasks, size):
            name = f"round-{index}-task-{start}"
            if not (folder / f"{name}.safetensors").exists():
                batch = [tasks[order[turn % len(tasks)]] for turn in range(start, min(start + size, stage.tasks))]
                answers = agent.search(simulator, batch, stage.budget, int(derive_seeds(seed, start)))
                record(folder, simulator, answers, name)
            progress(min(start + size, stage.tasks), stage.tasks, f"searching for fit {index + 1}")
