"""From an evaluation's config to its tasks, batches and folder. Planning loads no model and writes nothing."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from soto_env.errors import ModelError, SotoError
from soto_env.evaluation.batches import Batch, plan_batches
from soto_env.evaluation.export import check_export, export_geneval
from soto_env.evaluation.provenance import digest_tasks, package_versions
from soto_env.evaluation.run_folder import Manifest, Run
from soto_env.evaluation.run_writer import identity
from soto_env.evaluation.running import Pool, Progress, complete_run, open_pool
from soto_env.prompts import benchmarks
from soto_env.prompts.sets import limit_tasks, load_tasks
from soto_env.tasks import Task, check_each
from soto_env.worlds import World, load_world

if TYPE_CHECKING:
    from soto_agents.run_config import EvalConfig


@dataclass(frozen=True)
class Plan:
    """An evaluation that is ready to run. `tasks` are given by their position in the whole prompt list."""

    config: "EvalConfig"
    manifest: Manifest
    tasks: dict[int, Task]
    batches: list[Batch]

    def run(
        self, folder: Path | None, workers: int | None, ray: str | None, export: Path | None, progress: Progress | None
    ) -> Run:
        """Run or resume, as `EvalConfig.run` describes."""
        config, folder = self.config, folder or self._default_folder()
        if export is not None:
            prepared = check_each(self.tasks.values(), load_world(config.world, "cpu").prepare)
            check_export(Run(folder, self.manifest), dict(zip(self.tasks, prepared, strict=True)), export)
        with open_pool(config.device, workers, ray) as pool:
            run = self.run_on(pool, folder, progress)
        if export is not None:
            export_geneval(run, export)
        return run

    def run_on(self, pool: Pool, folder: Path, progress: Progress | None) -> Run:
        """Run or resume on a pool that is open."""
        return complete_run(folder, self.manifest, self.batches, self.config.evaluator, pool, progress)

    def _default_folder(self) -> Path:
        prompts = Path(self.config.prompts).stem if isinstance(self.config.prompts, str) else ""
        title = f"eval {prompts} {Path(self.config.agent_name).stem}"
        digest = hashlib.sha256(json.dumps(identity(self.manifest), sort_keys=True).encode()).hexdigest()
        return Path("runs", "-".join([*re.findall(r"[a-z0-9]+", title.lower()[:60]), digest[:8]]))


def make_plan(config: "EvalConfig") -> Plan:
    """Check the settings, and only then read the prompts, which may need a download."""
    resolved, world = config.resolved(), load_world(config.world, "cpu")
    _check_benchmark(config, world)
    listed = load_tasks(config.prompts)
    tasks = limit_tasks(listed, config.limit)
    if (suited := config.for_tasks(listed, config.extra_verifiers.values())) is not config:
        config, resolved = suited, suited.resolved()
    manifest = Manifest(
        config=config.model_dump(mode="json"),
        resolved=resolved,
        tasks=len(tasks) * config.samples,
        tasks_sha256=digest_tasks(tasks),
        packages=package_versions(),
    )
    max_rows = 1 if config.seconds else world.config.max_rows  # A time limit is for each prompt on its own.
    batches = plan_batches(listed, tasks, config.seed, config.samples, max_rows, config.budget)
    # The verifiers run as they were recorded, even if their files are edited meanwhile.
    recorded = {"verifier": config.verifier and resolved["verifier"], "extra_verifiers": resolved["extra_verifiers"]}
    return Plan(config.model_copy(update=recorded), manifest, tasks, batches)


def _check_benchmark(config: "EvalConfig", world: World) -> None:
    if config.prompts in benchmarks.NAMES:
        try:
            world.prepare(Task(benchmarks.SOURCES[benchmarks.NAMES[str(config.prompts)]].example))
        except ModelError:
            raise
        except SotoError as error:
            raise SotoError(
                f"The world {world.config.name!r} cannot draw the prompts of {config.prompts}. "
                f"Choose one that reads any text, such as --world flexar-3b. {error}"
            ) from error
