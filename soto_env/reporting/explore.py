"""What tokens mean: sheets of prefixes, each decoded under several seeds."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from random import Random

import torch
from PIL import Image
from torch import Tensor

from soto_env.errors import SotoError
from soto_env.images import read_image
from soto_env.reporting import canvas
from soto_env.search import Simulator
from soto_env.search.config import schedule_lengths
from soto_env.tasks import Task
from soto_env.verifiers.backbones.preprocess import resize

THUMB, GAP, GUTTER, MIN_WIDTH = 256, 20, 150, 1500  # Pixels.


def first_tokens(simulator: Simulator, task: Task | None, count: int, seed: int) -> list[int]:
    """Return up to `count` distinct first tokens: the prior's candidates for a task, or any of the vocabulary."""
    vocab_size = simulator.world.detokenizer.vocab_size
    count = min(count, vocab_size)
    if task is None:
        return Random(seed).sample(range(vocab_size), count)
    simulator = simulator.variant(num_candidates=count, branch_at="first", stop_action=False)
    proposal = simulator.propose(simulator.start([task], seed))
    return proposal.tokens[proposal.mask].tolist()


def sample_tokens(simulator: Simulator, task: Task, seed: int) -> list[int]:
    """Return a plain sample of the prior, at full length."""
    simulator = simulator.variant(num_candidates=1, schedule=[simulator.world.detokenizer.max_length])
    return simulator.advance(simulator.start([task], seed), [0]).tokens[0].tolist()


def encode_image(simulator: Simulator, path: Path, task: Task | None = None) -> tuple[list[int], Image.Image]:
    """Return the tokens of an image's centre, cropped to the world's shape, and that crop as the encoder saw it."""
    image, tasks = read_image(path), [task or Task("")]
    height, width = simulator.draw(tasks, [0], [[0]]).shape[-2:]
    scale = min(image.shape[1] / height, image.shape[2] / width)
    rows, columns = (max(round(side * scale), 1) for side in (height, width))
    top, left = (image.shape[1] - rows) // 2, (image.shape[2] - columns) // 2
    crop = resize(image[None, :, top : top + rows, left : left + columns], height, width)
    return simulator.encode(crop, tasks)[0].tolist(), canvas.to_pictures(crop)[0]


def doubling_prefixes(simulator: Simulator, tokens: Sequence[int]) -> dict[str, Sequence[int]]:
    """Check a sequence, and return its prefixes of 1, 2, 4... tokens under their labels."""
    detokenizer = simulator.world.detokenizer
    if not 1 <= len(tokens) <= detokenizer.max_length:
        raise SotoError(f"This world's sequences have 1 to {detokenizer.max_length} tokens, got {len(tokens)}.")
    for token in tokens:
        if not 0 <= token < detokenizer.vocab_size:
            raise SotoError(f"This world's tokens go from 0 to {detokenizer.vocab_size - 1}, got {token}.")
    return {canvas.count_tokens(length): tokens[:length] for length in schedule_lengths("geometric", len(tokens))}


@torch.no_grad()
def draw_sheet(
    simulator: Simulator,
    task: Task | None,
    prefixes: Mapping[str, Sequence[int]],
    seeds: Sequence[int],
    title: str,
    caption: str,
    original: Image.Image | None = None,
) -> Image.Image:
    """Draw a column for each prefix and a row for each seed, whose noise is that of a search for `task`.

    Where the seed changes nothing, as in a diffusion world, there is one row.
    """
    tasks, rows = [task or Task("")] * len(prefixes), dict[str, Tensor]()
    for seed in seeds:
        images = simulator.draw(tasks, [seed] * len(tasks), list(prefixes.values()))
        if len(rows) == 1 and torch.equal(images, *rows.values()):
            rows = {"any seed": images}
            break
        rows[f"seed {seed}"] = images
    labels, step = [*prefixes, *["original"] * (original is not None)], THUMB + GAP
    left, top = canvas.MARGIN + GUTTER, canvas.HEADER + 30
    size = (max(left + len(labels) * step + canvas.MARGIN, MIN_WIDTH), top + len(rows) * step + canvas.MARGIN)
    sheet = canvas.titled_canvas(size, title, caption)
    for column, label in enumerate(labels):
        canvas.write(sheet, (left + column * step + THUMB // 2, top - 20), label, 30, canvas.INK, "ms")
    for row, (label, images) in enumerate(rows.items()):
        canvas.write(sheet, (canvas.MARGIN, top + row * step + THUMB // 2), label, 28, canvas.MUTED, "lm")
        for column, picture in enumerate(canvas.to_pictures(images)):
            canvas.frame(sheet, picture, (left + column * step, top + row * step), THUMB, canvas.FAINT, 2)
    if original is not None:
        canvas.frame(sheet, original, (left + len(prefixes) * step, top), THUMB, canvas.WINNER, 6)
    return sheet.reduce(2)
