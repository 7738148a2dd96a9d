"""Everything that decides a run's results, as a `--config` file holds it."""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt

from soto_agents.base import SearchAgent, check_budget
from soto_agents.registry import make_agent
from soto_env.errors import SotoError
from soto_env.evaluation.provenance import digest_tasks, package_versions
from soto_env.evaluation.run_folder import Manifest, Run
from soto_env.evaluation.run_writer import identity
from soto_env.evaluation.runner import Batch, Evaluator, split_batches
from soto_env.evaluation.running import InProcess, Pool, Progress, complete_run
from soto_env.prompts.sets import limit_tasks, load_tasks
from soto_env.search import Simulator
from soto_env.search.config import EnvSettings
from soto_env.settings import Settings
from soto_env.verifiers import parse_verifier

Spec = str | dict[str, Any] | list[Any]


def _best_agent(run: dict[str, Any]) -> str:
    """The shipped value network knows the bundled world's own prior and verifier only."""
    own = run.get("verifier") in (None, "sprites") and run.get("env", {}).get("prior", "conditional") == "conditional"
    return "learned" if run.get("world") == "sprites" and own else "beam"


class RunConfig(Settings):
    """A run.

    Attributes:
        settings: The agent's settings.
        env: The env's other keywords, such as `prior` and `schedule`.
    """

    world: str = "sprites"
    verifier: Spec | None = None
    device: str | None = None
    budget: float = 64
    seed: NonNegativeInt = 0
    settings: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
    env: dict[str, Any] = {}  # noqa: RUF012
    agent: str = Field(default_factory=_best_agent)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        if misplaced := sorted(values.keys() & EnvSettings.model_fields.keys()):
            raise SotoError(f"The setting {misplaced[0]!r} belongs under 'env', not at the top of the config.")
        return super().parse(values)

    def build(self) -> tuple[SearchAgent, Simulator]:
        """Return the agent and its simulator, having checked the settings and loaded no model."""
        check_budget(self.budget)
        if misplaced := sorted(self.env.keys() & {"world", "verifier", "device"}):
            raise SotoError(f"The setting {misplaced[0]!r} belongs at the top of the config, not under 'env'.")
        if self.verifier is not None:
            parse_verifier(self.verifier)
        return make_agent(self.agent, **self.settings), Simulator(self.world, self.verifier, self.device, **self.env)


class EvalConfig(RunConfig):
    """An evaluation.

    Attributes:
        prompts: A named set, a file or folder, or a list.
        limit: How many of them to take, evenly across their tags.
        extra_verifiers: Verifiers that only score the final image, free of charge, by names of your choice.
    """

    prompts: str | tuple[str, ...]
    limit: PositiveInt | None = None
    extra_verifiers: dict[str, Spec] = {}  # noqa: RUF012

    def run(
        self,
        folder: str | Path | None = None,
        *,
        workers: int | None = None,
        ray: str | None = None,
        progress: Progress | None = None,
    ) -> Run:
        """Run into `folder`, or resume there, and return the finished run. `workers` and `ray` are as the flags.

        By default the folder is under runs/, with a name that follows from the settings.
        """
        manifest, batches = self.plan()
        folder = self._default_folder(manifest) if folder is None else Path(folder)
        return complete_run(folder, manifest, batches, self._pool(workers, ray), progress)

    def evaluator(self, device: str | None) -> Evaluator:
        """Return what does the work on a device. Its models are not loaded yet."""
        agent, simulator = self.model_copy(update={"device": device}).build()
        return Evaluator(agent, simulator, self.budget, self.seed, self.extra_verifiers)

    def plan(self) -> tuple[Manifest, list[Batch]]:
        """Read the prompts and resolve the settings, loading no model."""
        agent, simulator = self.model_copy(update={"device": "cpu"}).build()
        for spec in self.extra_verifiers.values():
            parse_verifier(spec)
        tasks, world = limit_tasks(load_tasks(self.prompts), self.limit), simulator.world.config
        agent = agent.parse(agent.defaults(simulator) | agent.model_dump(exclude_unset=True))
        resolved = {
            "world": world.model_dump(mode="json", include={"family", "options", "quality", "cuda_dtype"}),
            "verifier": self.verifier or world.verifier,
            "agent": agent.model_dump(mode="json", exclude={"env"}),
            "env": simulator.settings.parse(world.env | agent.env | self.env).model_dump(
                mode="json", exclude={"micro_batch", "cache_mb"}
            ),
        }
        manifest = Manifest(
            config=self.model_dump(mode="json"),
            resolved=resolved,
            tasks=len(tasks),
            tasks_sha256=digest_tasks(tasks),
            packages=package_versions(),
        )
        return manifest, split_batches(tasks, world.max_rows, self.budget)

    def _pool(self, workers: int | None, address: str | None) -> AbstractContextManager[Pool]:
        if workers is None and address is None:
            return nullcontext(InProcess(self.evaluator(self.device)))
        if find_spec("ray") is None:
            raise SotoError("Workers need Ray: pip install 'soto-env[ray]'.")
        from soto_env.evaluation.ray_pool import ray_pool

        return ray_pool(self.evaluator, self.device, workers, address)

    def _default_folder(self, manifest: Manifest) -> Path:
        title = f"eval {Path(self.prompts).stem if isinstance(self.prompts, str) else ''} {Path(self.agent).stem}"
        digest = hashlib.sha256(json.dumps(identity(manifest), sort_keys=True).encode()).hexdigest()
        return Path("runs", "-".join([*re.findall(r"[a-z0-9]+", title.lower()[:60]), digest[:8]]))
