"""Retrain the bundled worlds: `python -m soto_env.worlds.sprites.training OUT`."""

import json
import logging
import sys
from pathlib import Path

import tyro

from soto_env.errors import SotoError
from soto_env.worlds.registry import pick_device
from soto_env.worlds.sprites.training.art import NOTO_EMOJI, load_glyphs
from soto_env.worlds.sprites.training.loop import Trainer
from soto_env.worlds.sprites.training.pipeline import train_all


def retrain(
    out: Path, /, device: str | None = None, effort: float = 1.0, bf16: bool = False, font: Path = NOTO_EMOJI
) -> None:
    """Train sprites and sprites-grid from scratch. Run the same command again to resume.

    Args:
        out: The folder for checkpoints, weights, and a YAML file for each world.
        device: By default the best one present.
        effort: Scales the steps of every stage.
        bf16: Multiply matrices in bfloat16, which is faster only where the hardware has it.
        font: The Noto Color Emoji font.
    """
    if not 0 < effort <= 1000:
        raise SotoError(f"The effort must be above 0 and at most 1000, got {effort}.")
    chosen, glyphs = pick_device(device), load_glyphs(font)
    trainer = Trainer(out / "checkpoints", str(chosen), effort, bf16)
    # Later stages rest on the tokens of earlier ones, and each kind of device has its own random streams.
    settings, path = json.dumps({"effort": effort, "device": chosen.type}), trainer.folder / "settings.json"
    if path.exists() and (earlier := path.read_text(encoding="utf-8")) != settings:
        raise SotoError(f"{out} holds a run with {earlier}, not {settings}. Choose another folder.")
    trainer.folder.mkdir(parents=True, exist_ok=True)
    path.write_text(settings, encoding="utf-8")
    train_all(trainer, glyphs, out)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
    try:
        tyro.cli(retrain)
    except (SotoError, OSError) as error:
        print(error, file=sys.stderr)
        sys.exit(2)
