"""Everything that decides a run's results, as a `--config` file holds it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

import cloudpickle
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, TypeAdapter, field_serializer

from soto_agents.base import SearchAgent, check_budget
from soto_agents.eval_plan import Plan, make_plan
from soto_agents.registry import agent_name, default_agent, make_agent, resolve_agent
from soto_env.code_digest import digest_code
from soto_env.errors import SotoError
from soto_env.evaluation.run_folder import Run
from soto_env.evaluation.runner import Evaluator
from soto_env.evaluation.running import Progress
from soto_env.files import user_path
from soto_env.plugins import Plugin, loaded_plugins
from soto_env.search import Agent, Simulator, Stop
from soto_env.search.config import EnvSettings
from soto_env.settings import Settings, merge
from soto_env.tasks import Task
from soto_env.verifiers import describe_verifier, parse_verifier
from soto_env.worlds.registry import DEFAULT_WORLD, load_world, read_world_config

MAX_SAMPLES = 1000
REFERENCE_VERIFIER = "dino"  # DreamSim, the paper's choice, cannot be downloaded.

Spec = str | dict[str, Any] | list[Any]

# What of a world's file decides results, besides the defaults that reach the agent, the env and the verifier.
WORLD_IDENTITY = {"family", "options", "judge", "question_judge", "cuda_dtype"}


def _default_budget(run: dict[str, Any]) -> float:
    return read_world_config(run["world"]).budget


def _default_agent(run: dict[str, Any]) -> str:
    return default_agent(_simulator(run, "cpu"))


def _simulator(run: Mapping[str, Any], device: str | None) -> Simulator:
    if misplaced := sorted(run["env"].keys() & {"world", "verifier", "device"}):
        raise SotoError(f"The setting {misplaced[0]!r} belongs at the top of the config, not under 'env'.")
    if run["verifier"] is not None:
        parse_verifier(run["verifier"])
    return Simulator(run["world"], run["verifier"], device, **run["env"])


class RunConfig(Settings):
    """A run.

    Attributes:
        budget: By default the world's.
        until: End a search as soon as a finished image has this score.
        seconds: End a search after this long, with the best answer so far.
        settings: The agent's settings.
        env: The env's other keywords, such as `prior` and `schedule`.
        agent: A name, a policy's folder, or in Python any agent. By default the world's.
    """

    world: str = DEFAULT_WORLD
    verifier: Spec | None = None
    device: str | None = None
    budget: float = Field(default_factory=_default_budget)
    seed: NonNegativeInt = 0
    until: float | None = None
    seconds: PositiveFloat | None = None
    settings: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
    env: dict[str, Any] = {}  # noqa: RUF012
    agent: Any = Field(default_factory=_default_agent)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        if misplaced := sorted(values.keys() & EnvSettings.model_fields.keys()):
            raise SotoError(f"The setting {misplaced[0]!r} belongs under 'env', not at the top of the config.")
        return super().parse(values)

    @property
    def agent_name(self) -> str:
        return agent_name(self.agent)

    @property
    def stop(self) -> Stop:
        return Stop(until=self.until, seconds=self.seconds)

    def for_tasks(self, tasks: Sequence[Task], others: Iterable[Spec] = ()) -> Self:
        """Return the config with `dino`, if all tasks have a reference image that no verifier would read.

        `others` are the verifiers that score the final images, besides the default one.
        """
        if self.verifier is not None or not (tasks and all(task.reference for task in tasks)):
            return self
        world = load_world(self.world, "cpu" if isinstance(self.world, str) else None)
        if world.config.verifier is None:  # Its class builds its own, which may well read references.
            return self
        try:
            for spec in (None, *others):
                world.check_verifier(spec, [replace(world.prepare_free(tasks[0]), reference=None)])
        except SotoError:
            return self
        return self.parse(merge(self, {"verifier": REFERENCE_VERIFIER}))  # The default agent may change with it.

    def build(self) -> tuple[Agent, Simulator]:
        """Return the agent and its simulator, having checked the settings and loaded no model."""
        check_budget(self.budget)
        agent, simulator = make_agent(self.agent, **self.settings), _simulator(dict(self), self.device)
        if simulator.settings.prior == "uniform" and self.agent_name != "direct" and not simulator.world.has_logprobs:
            verifier = simulator.world.describe_verifier(self.verifier)
            if isinstance(verifier, dict) and verifier.get("name") == "likelihood":
                raise SotoError(
                    "Under the uniform prior all tokens are equally likely, so the verifier 'likelihood' cannot tell "
                    "images apart. Choose another verifier."
                )
        return agent, simulator

    def resolved(self) -> dict[str, Any]:
        """Return the settings with every default filled in, as JSON: what a run records, and is resumed only with.

        `code` holds a digest of each part that is the user's own.
        """
        agent, simulator = resolve_agent(*self.model_copy(update={"device": "cpu"}).build())
        world = simulator.world
        settings = agent if isinstance(agent, SearchAgent) else self.settings
        code = {"agent": digest_code(agent), "world": digest_code(type(world))}
        code["verifier"] = world.verifier_code(self.verifier)
        return {
            "world": world.config.model_dump(mode="json", include=WORLD_IDENTITY),
            "verifier": world.describe_verifier(self.verifier),
            "agent": TypeAdapter(Any).dump_python(settings, mode="json", exclude={"env"}, fallback=agent_name),
            "env": simulator.settings.model_dump(mode="json", exclude={"micro_batch", "cache_mb"}),
            "code": {part: digest for part, digest in code.items() if digest},
        }

    @field_serializer("agent")
    def _name_agent(self, agent: Any) -> str:
        return agent_name(agent)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle takes along the plugins, and an agent that only this process defines, for a worker to run."""
        return _unpickle, (loaded_plugins(), type(self), cloudpickle.dumps(dict(self)))


def _unpickle(plugins: Sequence[Plugin], kind: type[RunConfig], fields: bytes) -> RunConfig:
    for plugin in plugins:
        plugin.load()
    return kind.parse(cloudpickle.loads(fields))


class EvalConfig(RunConfig):
    """An evaluation.

    Attributes:
        prompts: A named set, a file or folder, or a list.
        limit: How many of them to take, as a fair sample.
        samples: How many times to search each, under other seeds.
        extra_verifiers: Verifiers that only score the final image, free of charge, by names of your choice.
    """

    prompts: str | tuple[str, ...]
    limit: PositiveInt | None = None
    samples: int = Field(default=1, ge=1, le=MAX_SAMPLES)
    extra_verifiers: dict[str, Spec] = {}  # noqa: RUF012

    def run(
        self,
        folder: str | Path | None = None,
        *,
        workers: int | None = None,
        ray: str | None = None,
        export_geneval: str | Path | None = None,
        progress: Progress | None = None,
    ) -> Run:
        """Run into `folder`, or resume there, and return the finished run. The other options are as the flags.

        By default the folder is under runs/, with a name that follows from the settings.
        """
        folder, export = (None if path is None else user_path(path) for path in (folder, export_geneval))
        return self.plan().run(folder, workers, ray, export, progress)

    def evaluator(self, device: str | None) -> Evaluator:
        """Return what does the work on a device. Its models are not loaded yet."""
        agent, simulator = resolve_agent(*self.model_copy(update={"device": device}).build())
        return Evaluator(agent, simulator, self.budget, self.extra_verifiers, self.stop)

    def resolved(self) -> dict[str, Any]:
        resolved, extras = super().resolved(), self.extra_verifiers
        if digest := digest_code([parse_verifier(spec) for spec in extras.values()]):
            resolved["code"]["extra_verifiers"] = digest
        return resolved | {"extra_verifiers": {name: describe_verifier(spec) for name, spec in extras.items()}}

    def plan(self) -> Plan:
        """Read the prompts and resolve the settings, loading no model."""
        return make_plan(self)
