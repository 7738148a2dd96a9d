"""The critic for diffusion worlds: a small convolutional network over the noisy sample."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from soto_agents.policy_files import WorldStamp
from soto_agents.recorder import shrink
from soto_agents.recordings import Nodes
from soto_agents.value.critic import SAMPLE, FittedCritic, Layout, Memory, chunks
from soto_env.models.flops import linear_flops
from soto_env.randomness import derive_seeds, normal
from soto_env.search import Simulator
from soto_env.search.state import Proposal
from soto_env.tasks import Task

LAYERS = ((1, 1), (2, 2), (2, 1), (3, 2), (3, 1), (4, 2), (4, 1))  # Channels, as multiples of the first's, and strides.
GROUPS = 4
MAX_SHIFT = 1 / 16  # Training moves samples by up to this share of their side, each way.


class DiffusionCritic(FittedCritic):
    """A token adds its noise to the next step's mean, so its value is nearly linear in that noise.

    The value and its gradient are averaged over a pair of opposite noises. Each candidate then costs only an inner
    product with its features. Training noises finished samples again, so one sample serves every step.

    Attributes:
        noise_levels: [N, 3], as in `recordings.Source`.
        variance: Of the clean samples.
    """

    noise_levels: Tensor
    variance: Tensor

    def __init__(self, layout: Layout, world: WorldStamp) -> None:
        super().__init__(layout)
        assert layout.sample is not None
        self.sample, self.token_features, base = layout.sample, world.token_features, layout.width
        self.register_buffer("noise_levels", torch.zeros(world.max_length, 3))
        self.register_buffer("variance", torch.ones(1))
        channels = [self.sample[0], *(base * multiple for multiple, _ in LAYERS)]
        self.layers = nn.ModuleList(
            _Layer(*sizes, stride, math.gcd(base, GROUPS) if index else 0, world.max_length)
            for index, (sizes, (_, stride)) in enumerate(zip(pairwise(channels), LAYERS, strict=True))
        )
        outputs = layout.embedding or layout.width
        self.head = _mlp(4 * channels[-1], self.hidden, outputs)
        # Without a dual encoder, the critic learns its own goal for each prompt.
        self.text = None if layout.embedding else _mlp(layout.text[1], self.hidden, outputs)

    def forward(self, noisy: Tensor, steps: Tensor) -> Tensor:
        """Return predictions [B, D] for the noisy samples of these steps [B]."""
        signal, noise, _ = self.noise_levels[steps, :, None, None, None].unbind(1)
        hidden = noisy * (signal.square() * self.variance + noise.square()).rsqrt()
        for layer in self.layers:
            hidden = layer(hidden, steps)
        return self.head(F.adaptive_avg_pool2d(hidden, 2).flatten(1))

    def calibrate(self, nodes: Nodes, rows: Tensor) -> None:
        assert nodes.samples is not None
        super().calibrate(nodes, rows)
        self.variance = nodes.samples[rows[:SAMPLE]].float().square().mean()[None].clamp_min(1e-3)

    def start(self, simulator: Simulator, tasks: Sequence[Task]) -> Memory:
        return [
            self.goals(simulator, tasks) if self.text is None else self._learned_goals(*self.read(simulator, tasks))
        ]

    def values(
        self, simulator: Simulator, memory: Memory, proposal: Proposal, previous: int, length: int
    ) -> tuple[Tensor, Memory]:
        stem, features = proposal.stem, simulator.state_features(proposal.stem)
        assert features is not None
        means, draws = shrink(features.chunk(2, 1)[0]), normal(derive_seeds(stem.keys), self.sample)
        parts = zip(*(part.split(8 * simulator.micro_batch) for part in (means, draws, memory[0])), strict=True)
        values, gradients = map(torch.cat, zip(*(self._linearise(length, *part) for part in parts), strict=True))

        # Features are sums over cells, scaled to unit variance.
        channels, height, width = self.sample
        across = round(math.sqrt(self.token_features / channels * width / height))
        cells = (self.token_features // channels // across, across)
        directions = F.adaptive_avg_pool2d(gradients, cells).flatten(1) * math.sqrt(height * width / math.prod(cells))
        gains = torch.cat(
            [
                (simulator.token_features(proposal.tokens[rows]) @ directions[rows, :, None])[..., 0]
                for rows in chunks(proposal, self.token_features)
            ]
        )
        # A noise that came twice would not be Gaussian, and the model would mistake it for part of the picture.
        repeated = (proposal.tokens[..., None] == stem.tokens[:, None, :length]).any(2)
        return (values[:, None] + gains).masked_fill(repeated, -torch.inf), memory

    def flops(self, previous: int, length: int, candidates: int) -> float:
        _, height, width = self.sample
        forward = linear_flops(self.head)
        for layer, (_, stride) in zip(self.layers, LAYERS, strict=True):
            height, width = -(-height // stride), -(-width // stride)
            forward += 2 * layer.get_parameter("convolution.weight").numel() * height * width
        start = self.layout.text[0] * linear_flops(self.text) if previous < 0 and self.text is not None else 0
        return start + 4 * forward + 2 * candidates * self.token_features  # Two noises, forward and backward.

    def loss(self, nodes: Nodes, rows: Tensor, end: int, generator: Generator) -> tuple[Tensor, Tensor]:
        """An unfinished node's sample is the image that was scored, so it teaches as a finished one does."""
        assert nodes.samples is not None
        clean, (labels, goals) = nodes.samples[rows].float(), self.targets(nodes, rows)
        size = min(end, self.horizon or end)
        steps = torch.full_like(rows, size - 1)
        if self.training:
            steps = torch.randint(size, rows.shape, generator=generator, device=rows.device)
            clean = _augment(clean, generator, flip=self.text is None)
        signal, noise, _ = self.noise_levels[steps, :, None, None, None].unbind(1)
        predictions = self(signal * clean + noise * torch.empty_like(clean).normal_(generator=generator), steps)
        if self.text is not None:
            predictions = (predictions * self._learned_goals(*self.read_recorded(nodes, nodes.owners[rows]))).sum(
                1, keepdim=True
            )
        return F.mse_loss(predictions, labels), (predictions * goals).sum(1)

    def _linearise(self, step: int, means: Tensor, draws: Tensor, goals: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values [B] of steps with these means, and their gradients [B, C, H, W] by the step's noise."""
        with torch.enable_grad():
            noise = torch.zeros_like(means, requires_grad=True)
            noisy = (means + self.noise_levels[step, 2] * (noise + torch.stack([draws, -draws]))).flatten(0, 1)
            predictions = self(noisy, torch.full((len(noisy),), step, device=means.device))
            values = (predictions.unflatten(0, (2, -1)) * goals).sum(2).mean(0)
            return values.detach(), torch.autograd.grad(values.sum(), noise)[0]

    def _learned_goals(self, text: Tensor, mask: Tensor) -> Tensor:
        assert self.text is not None
        return (self.text(text) * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class _Layer(nn.Module):
    """A convolution whose output is scaled and shifted for each step."""

    def __init__(self, inputs: int, outputs: int, stride: int, groups: int, steps: int) -> None:
        super().__init__()
        self.convolution, self.groups = nn.Conv2d(inputs, outputs, 3, stride, 1), groups
        self.modulation = nn.Parameter(torch.zeros(steps, 2 * outputs))

    def forward(self, x: Tensor, steps: Tensor) -> Tensor:
        scale, shift = F.embedding(steps, self.modulation)[..., None, None].chunk(2, 1)
        y = self.convolution(x)
        y = F.silu((F.group_norm(y, self.groups) if self.groups else y) * (1 + scale) + shift)
        return x + y if x.shape == y.shape else y


def _mlp(inputs: int, hidden: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(inputs, hidden), nn.SiLU(), nn.Linear(hidden, outputs))


def _augment(samples: Tensor, generator: Generator, flip: bool) -> Tensor:
    """Shift each sample, and with `flip` mirror half of them. Only dual encoders are nearly blind to mirroring."""
    count, _, height, width = samples.shape
    most = int(MAX_SHIFT * min(height, width))
    shifts = torch.randint(-most, most + 1, (2, count, 1), generator=generator, device=samples.device)
    ys, xs = ((torch.arange(n, device=samples.device) + by).clamp(0, n - 1) for n, by in zip((height, width), shifts))  # noqa: B905
    if flip:
        xs[::2] = xs[::2].flip(1)
    return samples.take_along_dim(ys[:, None, :, None], 2).take_along_dim(xs[:, None, None], 3)
