"""Gives both sides the same work in turns, and compares their times and outputs."""

import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import torch

from benchmarks.clock import Clock
from benchmarks.ours import Ours, quality
from benchmarks.presets import PRIOR_GUIDANCE, PRIOR_ROWS, Preset, Search
from benchmarks.reference import Outputs, Remote

# The largest difference in float32. A pixel that rounds to another 8-bit level moves a score.
TOLERANCES = {"latents": 1e-3, "pixels": 1e-3, "scores": 2e-3, "tokens": 0}


@dataclass(frozen=True)
class Row:
    """Seconds of each side, with our FLOPs if the work is one model's, and how far the outputs differ."""

    work: str
    ours: float
    theirs: float | None
    flops: float | None = None
    differences: tuple[tuple[str, float], ...] = ()

    @property
    def agrees(self) -> bool:
        return all(difference <= TOLERANCES[name] for name, difference in self.differences)


def differences(ours: Outputs, theirs: Outputs) -> tuple[tuple[str, float], ...]:
    """Return each output's largest difference; for tokens, the share that differ."""
    found = []
    for name, values in ours.items():
        torch.testing.assert_close(values.shape, theirs[name].shape)
        gap = (values.cpu() - theirs[name]).abs().float()
        found.append((name, float(gap.sign().mean() if name == "tokens" else gap.max())))
    return tuple(found)


class Comparison:
    def __init__(self, preset: Preset, ours: Ours, theirs: Remote | None, clock: Clock) -> None:
        self.preset, self.ours, self.theirs, self.clock = preset, ours, theirs, clock
        self._generator = torch.Generator().manual_seed(0)

    def warm_up(self) -> None:
        """Touch the weights and load what libraries load late, untimed."""
        tokens = torch.zeros(1, self.preset.shapes.length, dtype=torch.long, device=self.clock.device)
        image = torch.zeros(1, 3, 256, 256, device=self.clock.device)
        calls: list[tuple] = [("flow", tokens, [1], self._noise(1), 1), ("prior", 2), ("score", image)]
        for method, *arguments in calls:
            self.clock.time(partial(getattr(self.ours, method), *arguments))
            if self.theirs:
                self.theirs(method, *arguments)

    def parts(self) -> dict[str, Row]:
        """Time each model alone."""
        preset, length = self.preset, self.preset.shapes.length
        latents = self._noise(preset.decoded)
        # A quarter above each 8-bit level, where truncating and rounding agree.
        images = (torch.randint(255, (preset.scored, 3, 16, 16), generator=self._generator) + 0.25) / 255
        images = torch.nn.functional.interpolate(images, size=256).to(self.clock.device)
        flops = preset.scored * self.ours.verifier.flops
        return {
            "short flow": self._flow(sorted(preset.short), f"up to {max(preset.short)}"),
            "flow": self._flow([length] * preset.decoded, str(length)),
            "vae": self._run(f"VAE, {preset.decoded} images", None, "vae", latents),
            "short prior": self._prior(32, 0),
            "prior": self._prior(length, preset.probes),
            "verifier": self._run(f"ImageReward, {preset.scored} images from tensors", flops, "score", images),
        }

    def search(self, search: Search) -> Row:
        """Time a whole search."""
        return self._run(str(search), None, "search", asdict(search), self.ours.noise_of(search))

    def _flow(self, lengths: list[int], title: str) -> Row:
        """No two rows share their noise: with few steps, the null pass that this saves would count for too much."""
        model, steps = self.ours.tokenizer, self.preset.flow_steps
        tokens = torch.randint(model.vocab_size, (len(lengths), model.max_length), generator=self._generator)
        flops = sum(model.flops(length, quality(steps)) - model.codec.decode_flops for length in lengths)
        work = f"Flow, {len(lengths)} prefixes of {title} tokens, {steps} step{'s' * (steps > 1)}"
        return self._run(work, flops, "flow", tokens.to(self.clock.device), lengths, self._noise(len(lengths)), steps)

    def _prior(self, length: int, probes: int) -> Row:
        prior, work = self.ours.world.prior, f"Prior, {PRIOR_ROWS} rows x {length} tokens"
        assert prior
        flops = prior.flops(0, PRIOR_GUIDANCE) + PRIOR_ROWS * sum(
            prior.flops(n, PRIOR_GUIDANCE) for n in range(1, length)
        )
        if not probes or not self.theirs:
            return self._run(work, flops, "prior", length)

        # The reference keeps nothing between tokens, so a token's time is its own, and about linear in its position.
        positions = [(2 * index + 1) * length // (2 * probes) for index in range(probes)]
        seconds, outputs = self.clock.time(partial(self.ours.prior, length))
        probed, predicted = self.theirs("probe", outputs["tokens"], positions)
        gaps = differences({"tokens": outputs["tokens"][:, positions]}, predicted)
        work += f" (reference: from {probes} positions)"
        return _announce(Row(work, seconds, probed * length / probes, flops, gaps))

    def _run(self, work: str, flops: float | None, method: str, *arguments: Any) -> Row:
        do: Callable[[], Outputs] = partial(getattr(self.ours, method), *arguments)
        rows = []
        for _ in range(self.preset.rounds):
            seconds, outputs = self.clock.time(do)
            theirs, expected = self.theirs(method, *arguments) if self.theirs else (None, None)
            rows.append(Row(work, seconds, theirs, flops, differences(outputs, expected) if expected else ()))
        best = min((row.theirs for row in rows if row.theirs is not None), default=None)
        return _announce(replace(min(rows, key=lambda row: row.ours), theirs=best))

    def _noise(self, count: int) -> torch.Tensor:
        return torch.randn(count, *self.ours.tokenizer.noise_shape, generator=self._generator).to(self.clock.device)


def _announce(row: Row) -> Row:
    other = "" if row.theirs is None else f", the reference {row.theirs:.2f} s"
    print(f"{row.work}: {row.ours:.2f} s{other}", file=sys.stderr)
    return row
