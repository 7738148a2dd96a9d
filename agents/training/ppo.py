"""`soto train` with PPO, in either env. The work is sb3-contrib's `MaskablePPO`, on our own networks."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, cast

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from sb3_contrib import MaskablePPO
from stable_baselines3.common.callbacks import ConvertCallback
from stable_baselines3.common.logger import KVWriter, Logger

from soto_agents.base import MAX_BUDGET
from soto_agents.policies.agents import SearchPolicyAgent, TokenPolicyAgent
from soto_agents.policies.grounding import ground
from soto_agents.policies.network import PolicyNetwork
from soto_agents.policies.sb3 import NetworkPolicy
from soto_agents.policies.search import SearchPolicy, SearchShape
from soto_agents.policies.tokens import TokenPolicy, TokenShape
from soto_agents.policy_files import (
    DESCRIPTION,
    Objective,
    PolicyInfo,
    WorldStamp,
    load_network,
    read_policy_info,
    save_policy,
)
from soto_agents.training import Progress, TrainConfig, describe_inputs, policy_env
from soto_agents.training.checkpoints import CHECKPOINT, load_checkpoint, save_checkpoint
from soto_agents.training.log import Log
from soto_env.envs.sb3 import make_sb3_env
from soto_env.errors import SotoError
from soto_env.evaluation.batches import Batch, split_batches
from soto_env.evaluation.runner import Evaluator
from soto_env.evaluation.summary import summarize
from soto_env.isolation import isolated
from soto_env.prompts.sets import load_tasks
from soto_env.randomness import as_seeds, derive_seeds
from soto_env.search import Simulator
from soto_env.search.config import EnvSettings
from soto_env.search.frontier import FrontierSettings
from soto_env.settings import Settings, check_names

MAX_ROLLOUT = 1_000_000

Share = Annotated[float, Field(ge=0, le=1)]


class Hyperparameters(Settings):
    """`MaskablePPO`'s settings, under its names. The learning rate falls linearly to a tenth."""

    n_steps: PositiveInt = 16
    batch_size: Annotated[int, Field(ge=2)] = 128
    n_epochs: PositiveInt = 4
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 2e-3
    gamma: Share = 1.0
    gae_lambda: Share = 0.9
    clip_range: PositiveFloat = 0.2
    ent_coef: NonNegativeFloat = 0.0
    vf_coef: NonNegativeFloat = 0.5
    max_grad_norm: PositiveFloat = 1.0


class PPOConfig(TrainConfig):
    """Trains a policy of `SoTo/Tokens-v0` or `SoTo/Search-v0`.

    Attributes:
        rollout_env: Env keywords for the training episodes only, such as a cheaper `quality`.
        network: The fields of `TokenShape` or `SearchShape`.
        grounding: For a token policy, the plain samples from which it first counts which tokens go with which prompts.
        steps: How long to train, in env steps, rounded up to whole updates. Raise it to train on.
        checkpoint_every: The steps from one checkpoint, with its evaluation, to the next.
        held_out: How many prompts, from the end of the list, are kept out of training for those evaluations.
    """

    env_id: Literal["SoTo/Tokens-v0", "SoTo/Search-v0"] = "SoTo/Tokens-v0"
    rollout_env: dict[str, Any] = {}  # noqa: RUF012 (pydantic copies defaults)
    network: dict[str, Any] = {}  # noqa: RUF012
    grounding: NonNegativeInt = 4096
    num_envs: Annotated[int, Field(ge=2)] = 64
    steps: PositiveInt = 100_000
    checkpoint_every: PositiveInt = 16_384
    held_out: PositiveInt = 200
    ppo: Hyperparameters = Hyperparameters()

    @isolated
    def run(self, folder: Path, progress: Progress | None = None) -> dict[str, Any]:
        training = _Training(self, folder, progress or (lambda *_: None))
        with self.claim(folder, training.inputs, may_change=("steps",)):
            return training.run()


class _Writer(Log, KVWriter):
    def write(self, key_values: dict[str, Any], key_excluded: dict[str, Any], step: int = 0) -> None:
        self.add(key_values, step)


class _Training:
    """One run. Each round, from one checkpoint to the next, has its own seed, so resuming changes no result."""

    def __init__(self, config: PPOConfig, folder: Path, progress: Progress) -> None:
        """Check the settings and the prompts."""
        self.config, self.folder, self.progress = config, folder, progress
        if config.num_envs * config.ppo.n_steps > MAX_ROLLOUT:
            raise SotoError(f"An update holds 'num_envs' times 'n_steps' steps, and the limit is {MAX_ROLLOUT:,}.")
        if config.num_envs * config.ppo.n_steps % config.ppo.batch_size == 1:
            raise SotoError("This 'batch_size' leaves a batch of one step, whose advantage cannot be normalised.")
        self.searches = config.env_id == "SoTo/Search-v0"
        if self.searches:
            check_names(config.env | config.rollout_env, [*EnvSettings.model_fields, *FrontierSettings.model_fields])
        self.shape = (SearchShape if self.searches else TokenShape).parse(config.network)
        self.frontier: FrontierSettings | None
        self.frontier, self.env = FrontierSettings.split(config.env) if self.searches else (None, config.env)
        rollouts = config.env | config.rollout_env
        if EnvSettings.parse(FrontierSettings.split(rollouts)[1] if self.searches else rollouts).observe:
            raise SotoError("These networks read neither pixels nor candidates' scores, so leave 'observe' out.")
        EnvSettings.parse(self.env)
        self.simulator = Simulator(config.world, config.verifier, config.device, **self.env)
        tasks = load_tasks(config.prompts or self.simulator.world.config.prompts)
        if len(tasks) <= config.held_out:
            raise SotoError(f"Holding out {config.held_out} of {len(tasks)} prompts leaves none. Lower 'held_out'.")
        self.simulator.prepare(tasks)
        self.tasks, self.held_out = tasks[: -config.held_out], tasks[-config.held_out :]
        self.world = WorldStamp.of(self.simulator, tasks[0].prompt)
        self.inputs = describe_inputs(self.simulator, tasks)
        self.curve: list[dict[str, Any]] = []

    def run(self) -> dict[str, Any]:
        config, folder = self.config, self.folder
        self._clock, self._flops = time.perf_counter(), 0.0
        with self._seeded(0):
            model = self._model()
        if (folder / CHECKPOINT).exists():
            self.curve = load_checkpoint(folder, self.world, self.network, model.policy.optimizer)
            self._save_policy()
        elif (folder / DESCRIPTION).exists():
            self._resume_from_policy()
        model.set_logger(Logger(None, [_Writer(folder)]))
        if not self.curve:
            self.progress(0, config.steps, "starting")
            if isinstance(self.network, TokenPolicy):
                ground(self.network, self.rollouts, self.tasks, config.grounding, config.seed)
            self._checkpoint(model)
        model.num_timesteps = self.curve[-1]["steps"]
        while model.num_timesteps < config.steps:
            self._round(model)
            self._checkpoint(model)
        self.progress(config.steps, config.steps, self._note())
        return self.curve[-1]

    def _resume_from_policy(self) -> None:
        """Without the checkpoint, only the optimizer's state is lost."""
        info = read_policy_info(self.folder)
        info.world.check(self.world, f"The policy {self.folder}")
        self.network.load_state_dict(load_network(self.folder, self._network, "cpu").state_dict())
        self.curve = info.training["curve"]

    def _network(self) -> PolicyNetwork:
        if isinstance(self.shape, SearchShape):
            return SearchPolicy(self.world, self.shape)
        return TokenPolicy(self.world, cast(TokenShape, self.shape))

    def _model(self) -> MaskablePPO:
        config, simulator = self.config, self.simulator
        keywords = config.env | config.rollout_env
        self.network = self._network()
        if self.searches:
            keywords["step_flops"] = self.network.flops(0, FrontierSettings.split(keywords)[0].frontier_size)
        keywords |= {"world": simulator.world, "verifier": config.verifier, "prompts": self.tasks}
        env = make_sb3_env(config.num_envs, config.env_id, **keywords)
        self.rollouts: Simulator = env.get_attr("simulator", 0)[0]
        return MaskablePPO(
            NetworkPolicy,
            env,
            policy_kwargs={"network": self.network},
            stats_window_size=4 * config.num_envs,
            device=simulator.device,
            **config.ppo.model_dump(),
        )

    def _round(self, model: MaskablePPO) -> None:
        config = self.config

        def report(*_: Any) -> bool:
            self.progress(min(model.num_timesteps, config.steps), config.steps, self._note())
            return True

        model.lr_schedule = lambda _: config.ppo.learning_rate * max(1 - 0.9 * model.num_timesteps / config.steps, 0.1)
        assert model.env is not None
        model.set_env(model.env, force_reset=True)
        with self._seeded(model.num_timesteps + 1) as seed:
            model.env.seed(seed)
            steps = min(config.checkpoint_every, config.steps - model.num_timesteps)
            try:
                with torch.enable_grad():
                    model.learn(steps, ConvertCallback(report), reset_num_timesteps=False)
                diverged = not all(weight.isfinite().all() for weight in self.network.parameters())
            except ValueError as error:  # This is how torch's distributions refuse logits that have blown up.
                if not (diverged := "to satisfy the constraint" in str(error)):
                    raise
        if diverged:
            raise SotoError(
                f"PPO diverged by step {model.num_timesteps:,}. {self.folder} keeps the policy of step "
                f"{self.curve[-1]['steps']:,}. Lower ppo.learning_rate, and train into another folder."
            )

    def _checkpoint(self, model: MaskablePPO) -> None:
        """Save the policy, evaluate it as `--agent` would run it, and save what resuming needs."""
        self._save_policy()
        agent: SearchPolicyAgent | TokenPolicyAgent
        if self.frontier:
            agent, budget = SearchPolicyAgent.open(self.folder), self.frontier.budget
        else:
            agent, budget = TokenPolicyAgent.open(self.folder, samples=1), MAX_BUDGET
        evaluator = Evaluator(agent, self.simulator, budget)
        evaluator.load(self.held_out)
        batches = split_batches(dict(enumerate(self.held_out)), self.simulator.world.config.max_rows, 1)
        summary = summarize(done.result for tasks in batches for done in evaluator.run(Batch(tasks, self.config.seed)))

        now, flops, last = time.perf_counter(), self.rollouts.ledger.flops, self.curve[-1] if self.curve else {}
        point = {
            "steps": model.num_timesteps,
            "score": summary.score,
            "accuracy": summary.accuracy,
            "spent": summary.spent,
            "training_spent": last.get("training_spent", 0) + (flops - self._flops) / self.simulator.costs.unit,
            "seconds": last.get("seconds", 0) + now - self._clock,
        }
        self.curve.append(point)
        self._clock, self._flops = now, flops
        save_checkpoint(self.folder, self.world, self.network, model.policy.optimizer, self.curve)
        self._save_policy()
        for name in ("score", "accuracy", "spent"):
            if point[name] is not None:
                model.logger.record(f"held_out/{name}", point[name])
        model.logger.dump(model.num_timesteps)

    def _save_policy(self) -> None:
        info = PolicyInfo(
            kind="search" if self.frontier else "tokens",
            world=self.world,
            objective=Objective.of(self.simulator).with_weights(self.simulator),
            network=self.shape.model_dump(),
            env=policy_env(self.env),
            search=self.frontier.model_dump(mode="json", exclude_unset=True) if self.frontier else {},
            training={"config": self.config.model_dump(mode="json"), "curve": self.curve},
        )
        save_policy(self.folder, info, self.network)

    def _note(self) -> str:
        last = self.curve[-1]
        accuracy = "" if last["accuracy"] is None else f", accuracy {last['accuracy']:.0%}"
        return f"held-out score {last['score']:.3f}{accuracy}"

    @contextmanager
    def _seeded(self, index: int) -> Iterator[int]:
        """Seed the global generators, which stable-baselines3 draws from, and put them back afterwards."""
        seed, state = int(derive_seeds(as_seeds([self.config.seed]), index)), np.random.get_state()
        device = self.simulator.device
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            torch.default_generator.manual_seed(seed)
            if device.type == "cuda":
                torch.cuda.default_generators[device.index].manual_seed(seed)
            np.random.seed(seed % 2**32)
            try:
                yield seed
            finally:
                np.random.set_state(state)
