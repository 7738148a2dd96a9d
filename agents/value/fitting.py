"""Fits a critic to recorded nodes."""

from collections.abc import Callable
from typing import Any

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Generator, Tensor, nn

from soto_agents.policy_files import WorldStamp
from soto_agents.recordings import Nodes, Source
from soto_agents.value.critic import SAMPLE, CriticShape, FittedCritic, Layout
from soto_agents.value.diffusion_critic import DiffusionCritic
from soto_agents.value.token_critic import TokenCritic
from soto_env.errors import SotoError
from soto_env.settings import Settings

HELD_OUT = 0.05  # Of the distinct prompts.
WARMUP = 100
REPORT_EVERY, MEASURE_EVERY = 100, 500


class Fitting(Settings):
    """AdamW's settings. The rate warms up, and falls to zero over the second half of the steps."""

    steps: PositiveInt = 4000
    batch: PositiveInt = 256
    rate: PositiveFloat = 4e-3


def build_critic(layout: Layout, world: WorldStamp) -> FittedCritic:
    """Return an untrained critic of the kind that `layout` describes."""
    return (DiffusionCritic if layout.sample else TokenCritic)(layout, world)


def fit(
    source: Source,
    nodes: Nodes,
    shape: CriticShape,
    fitting: Fitting,
    seed: int,
    device: torch.device,
    report: Callable[[int, dict[str, Any]], object],
) -> tuple[FittedCritic, float | None]:
    """Return a new critic, and the share of the variance of scores that it explains on held-out prompts.

    The longest nodes count as finished. `report` is called now and then with the step, and figures to log.
    """
    distinct, groups = nodes.prompts.unique(dim=0, return_inverse=True)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        held = (torch.randperm(len(distinct)) < int(HELD_OUT * len(distinct)))[groups][nodes.owners]
        order = torch.randperm(len(held))
        critic = build_critic(_layout(source, nodes, shape), source.world)
    assert nodes.relabelled is not None
    rows, held_rows = order[~held[order]], order[(held & ~nodes.relabelled)[order]][:SAMPLE]
    if not len(rows):
        rows, held_rows = order, order[:0]
    if isinstance(critic, DiffusionCritic):
        critic.noise_levels = torch.tensor(source.noise_levels)
    critic.calibrate(nodes, rows)

    end, generator = int(nodes.lengths.max()), Generator(device).manual_seed(seed)
    critic, nodes, rows, held_rows = critic.to(device), nodes.to(device), rows.to(device), held_rows.to(device)
    optimizer = torch.optim.AdamW(critic.parameters(), betas=(0.9, 0.98), weight_decay=0.05, fused=True)
    bounds = _chances(nodes)[rows].double().cumsum(0)

    def explained() -> float | None:
        return _explained(critic, nodes, held_rows.split(fitting.batch), end) if len(held_rows) else None

    with torch.enable_grad():
        for step in range(fitting.steps):
            draws = torch.rand(fitting.batch, generator=generator, device=device, dtype=bounds.dtype) * bounds[-1]
            batch = rows[torch.searchsorted(bounds, draws)]
            loss, _ = critic.train().loss(nodes, batch, end, generator)
            if step % REPORT_EVERY == 0 or step == fitting.steps - 1:
                if not loss.isfinite():
                    raise SotoError(f"The fit diverged by step {step:,}. Lower fitting.rate.")
                measured = {} if step % MEASURE_EVERY else {"held_out/explained_variance": explained()}
                report(step, {"train/loss": loss.item()} | measured)
            critic.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(critic.parameters(), 1.0)
            optimizer.param_groups[0]["lr"] = fitting.rate * min((step + 1) / WARMUP, 1, 2 - 2 * step / fitting.steps)
            optimizer.step()
    return critic.requires_grad_(False).eval(), explained()


def _layout(source: Source, nodes: Nodes, shape: CriticShape) -> Layout:
    features = source.world.prompt_features
    if nodes.text is None and features % shape.parts:
        raise SotoError(f"A prompt's {features} features do not make {shape.parts} equal 'parts'.")
    sizes = {
        "words": min(shape.words, max(len(nodes.ids), 1)),
        "text": (shape.parts, features // shape.parts) if nodes.text is None else nodes.text.shape[1:],
        "pooled": nodes.text is None,
        "embedding": 0 if nodes.embeddings is None else nodes.embeddings.shape[1],
        "sample": None if nodes.samples is None else nodes.samples.shape[1:],
    }
    return Layout.parse(shape.model_dump() | sizes)


def _chances(nodes: Nodes) -> Tensor:
    """Weigh each node [B] by how much the scores of its task vary: where they all agree, there is little to learn."""
    if nodes.embeddings is not None:
        return torch.ones_like(nodes.scores)

    def task_means(values: Tensor) -> Tensor:
        return (nodes.owners.bincount(values) / nodes.owners.bincount())[nodes.owners]

    spreads = task_means((nodes.scores - task_means(nodes.scores)).abs())
    return spreads + spreads.mean() / 10 + 1e-9


@torch.no_grad()
def _explained(critic: FittedCritic, nodes: Nodes, batches: tuple[Tensor, ...], end: int) -> float | None:
    generator = Generator(nodes.scores.device).manual_seed(0)
    values = torch.cat([critic.eval().loss(nodes, batch, end, generator)[1] for batch in batches])
    truths = torch.mul(*critic.targets(nodes, torch.cat(batches))).sum(1)
    variance = truths.var(correction=0)
    return float(1 - (values - truths).square().mean() / variance) if variance else None
