"""`soto train` for critics: search, record, fit, and compare the result with the untrained agents."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import NonNegativeInt, PositiveInt

from soto_agents.base import SearchAgent, check_budget
from soto_agents.best_of_n import BestOfN
from soto_agents.policy_files import DESCRIPTION, WEIGHTS, PolicyInfo, read_policy_info, save_policy
from soto_agents.recorder import recording
from soto_agents.recordings import Source, check_recording, digest_recordings, read_recordings
from soto_agents.registry import make_agent
from soto_agents.training import MACHINE_SETTINGS, Progress, TrainConfig, describe_inputs, policy_env
from soto_agents.training.log import Log
from soto_agents.value.agent import Learned
from soto_agents.value.comparison import Comparison
from soto_agents.value.critic import CriticShape
from soto_agents.value.fitting import Fitting, fit
from soto_env.errors import SotoError
from soto_env.files import write_whole
from soto_env.isolation import isolated
from soto_env.prompts.sets import load_tasks
from soto_env.randomness import as_seeds, derive_seeds
from soto_env.search import Simulator
from soto_env.search.config import EnvSettings, schedule_lengths
from soto_env.settings import Settings
from soto_env.tasks import Task
from soto_env.worlds.registry import pick_device
from soto_env.worlds.world import WorldConfig

BATCH = 64  # Tasks in one file of the recording, which is the most that an interruption loses.
NOT_COMPARED = "The learned agent was not compared with the untrained ones, which takes rounds and held-out prompts."


class Round(Settings):
    """Searches to record before the next fit. They are best-of-N until there is a critic, and then guided by it.

    Attributes:
        settings: Those of the agent that searches.
        relabel: How many other prompts each image is also scored against, unless the verifier is a dual encoder.
    """

    tasks: PositiveInt
    budget: float
    settings: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
    relabel: NonNegativeInt = 0


class ValueConfig(TrainConfig):
    """Trains the critic of the `learned` agent.

    Attributes:
        recordings: Folders of earlier searches to start from. With no rounds, they are all it takes: no model loads.
    """

    recordings: tuple[str, ...] = ()
    rounds: tuple[Round, ...] = ()
    network: CriticShape = CriticShape()
    fitting: Fitting = Fitting()
    comparison: Comparison = Comparison()

    @isolated
    def run(self, folder: Path, progress: Progress | None = None) -> dict[str, Any]:
        training = _Training(self, folder, progress or (lambda *_: None))
        with self.claim(folder, training.inputs):
            return training.run()


class _Training:
    """One run. A stage is a round, or None for the given recordings, and each ends with a fit that is saved."""

    def __init__(self, config: ValueConfig, folder: Path, progress: Progress) -> None:
        """Refuse now what would otherwise fail after a round of searches, whose settings then bind the folder."""
        self.config, self.folder, self.progress = config, folder, progress
        self.given, self.own = [*map(Path, config.recordings)], folder / "recording"
        self.stages: list[Round | None] = [*([None] if self.given else []), *config.rounds]
        if not self.stages:
            raise SotoError("Training a critic needs 'recordings' to learn from, or 'rounds' of searches.")
        self.schedule = EnvSettings.resolve(WorldConfig.parse({}), config.env).schedule
        as_seeds([config.seed])
        check_budget(config.comparison.budget)
        for name in config.comparison.agents:
            make_agent(name)
        for index, stage in enumerate(self.stages):
            if stage:
                check_budget(stage.budget)
                (Learned if index else BestOfN).parse(stage.settings)
        self.inputs: dict[str, Any] = {}
        self.held_out: Sequence[Task] = ()
        if config.rounds:
            self.simulator = simulator = Simulator(config.world, config.verifier, config.device, **config.env)
            tasks = load_tasks(config.prompts or simulator.world.config.prompts)
            simulator.prepare(tasks)
            self.inputs, (self.tasks, self.held_out) = describe_inputs(simulator, tasks), config.comparison.split(tasks)
            source, self.schedule = Source.of(simulator, tasks[0].prompt), simulator.schedule
            for recorded in (*self.given, self.own):
                check_recording(recorded, source)

    def run(self) -> dict[str, Any]:
        folder = self.folder
        figures = read_policy_info(folder).training["stages"] if (folder / DESCRIPTION).exists() else []
        if not (folder / WEIGHTS).exists():
            figures = []  # The searches are recorded, so only the fits are repeated.
        elif figures and figures[-1]["recordings"] != digest_recordings(self.given):
            figures = figures[:-1]
        for index in range(len(figures), len(self.stages)):
            figures = [*figures, self._stage(index, figures)]

        info = read_policy_info(folder)
        if "comparison" not in info.training:
            info = info.model_copy(update={"training": info.training | {"comparison": self._compare()}})
            write_whole(folder / DESCRIPTION, [info.to_bytes()])
        seconds = sum(stage["seconds"] for stage in figures)
        last = {"nodes": figures[-1]["nodes"], "explained": figures[-1]["explained"], "seconds": seconds}
        return last | info.training["comparison"]

    def _stage(self, index: int, earlier: list[Any]) -> dict[str, Any]:
        """Record a round, fit a new critic to all that has been recorded, and save it. Return its figures."""
        config, started, stage = self.config, time.perf_counter(), self.stages[index]
        if stage:
            agent = Learned.open(self.folder, **stage.settings) if index else BestOfN.parse(stage.settings)
            self._record(agent, stage, index)
        searched, listing = time.perf_counter(), digest_recordings(self.given)
        source, nodes = read_recordings([*self.given, *([self.own] if stage else [])])
        if nodes.lengths.max() < (end := schedule_lengths(self.schedule, source.world.max_length)[-1]):
            raise SotoError(f"The recordings hold no complete sequence of {end} tokens, so no final score.")

        log = Log(self.folder)

        def report(step: int, figures: dict[str, Any]) -> None:
            log.add(figures, index * config.fitting.steps + step)
            self.progress(step + 1, config.fitting.steps, f"fit {index + 1} of {len(self.stages)}")

        device = pick_device(config.device)
        critic, explained = fit(source, nodes, config.network, config.fitting, config.seed, device, report)
        figures = {
            "nodes": len(nodes.scores),
            "explained": explained,
            "seconds": time.perf_counter() - started,
            "search_seconds": searched - started,
            "recordings": listing,
        }
        prior = {"prior": source.objective.prior} if source.objective.prior else {}
        info = PolicyInfo(
            kind="value",
            world=source.world,
            objective=source.objective,
            network=critic.layout.model_dump(),
            env=prior | policy_env(config.env),
            training={"config": config.model_dump(mode="json"), "stages": [*earlier, figures]},
        )
        save_policy(self.folder, info, critic, torch.float16)
        log.add({"held_out/explained_variance": explained}, (index + 1) * config.fitting.steps)
        return figures

    def _record(self, agent: SearchAgent, stage: Round, index: int) -> None:
        seed, tasks = derive_seeds(as_seeds([self.config.seed]), index), self.tasks
        order = torch.randperm(len(tasks), generator=torch.Generator().manual_seed(int(seed))).tolist()
        size = min(BATCH, len(tasks))  # A prompt that stood twice in a batch would get the same search twice.
        agent, simulator = agent.resolve(self.simulator)
        for start in range(0, stage.tasks, size):
            name = f"round-{index}-task-{start}"
            if not (self.own / f"{name}.safetensors").exists():
                batch = [tasks[order[turn % len(tasks)]] for turn in range(start, min(start + size, stage.tasks))]
                with recording(self.own, simulator, batch, name, stage.relabel):
                    agent.search(simulator, batch, stage.budget, int(derive_seeds(seed, start)))
            self.progress(min(start + size, stage.tasks), stage.tasks, f"searching for fit {index + 1}")

    def _compare(self) -> dict[str, Any]:
        config = self.config
        if not (self.held_out and config.comparison.agents):
            return {"verdict": NOT_COMPARED}
        # Each agent keeps its own tuned settings, so the training's must not bind the others.
        keywords = {key: value for key, value in config.env.items() if key in ("prior", "quality", *MACHINE_SETTINGS)}
        simulator = Simulator(self.simulator.world, config.verifier, **keywords)
        return config.comparison.run(Learned.open(self.folder), simulator, self.held_out, config.seed, self.progress)
