"""What a downloaded checkpoint holds, read without judging its network."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from soto_env import hub
from soto_env.errors import SotoError
from soto_env.files import user_path
from soto_env.models.flexar.reader import token_grid
from soto_env.models.flexar.release import CONFIG_FILE, Release
from soto_env.models.hydra import Node

WORLDS_BY_WIDTH = {1152: "flexar-382m", 1664: "flexar-1b", 2304: "flexar-3b"}


@dataclass(frozen=True)
class Outline:
    """What a FlexAR's config says of its inputs and companions. It can be read where the network is refused.

    Attributes:
        tokenizer: The image tokenizer's repository, or None if that is a file on the authors' machine.
        grid: Whether the tokens are a grid's.
    """

    tokenizer: str | None
    text_model: str | None
    num_classes: int | None
    width: int
    grid: bool
    guidance: float | None

    @classmethod
    def read(cls, folder: Path) -> Self:
        root = Node.load(folder / CONFIG_FILE)
        models = root.child("model").child("meta_model").child("models")
        inputs = models.child("ar_image_model").child("preprocessor")
        text, image = models.optional("text_encoder"), models.optional("image_tokenizer")
        tokenizer = image.get("model_id", str, Release.tokenizer) if image else Release.tokenizer
        generation = root.optional("generation")
        return cls(
            tokenizer=None if image and image.value("checkpoint_path", None) else tokenizer,
            text_model=text.child("t5_embedder").value("hf_hub_path", "google/flan-t5-xl") if text else None,
            num_classes=inputs.get("num_classes", int, None),
            width=inputs.get("embed_dim", int),
            grid=image is not None and is_grid(token_grid(image, list(Release.token_grid))),
            guidance=generation.get("cfg_factor", float, None) if generation else None,
        )


def is_grid(shape: tuple[int, ...]) -> bool:
    return sum(side > 1 for side in shape) > 1


def describe_folder(folder: Path) -> dict[str, Any]:
    """Return the world file for a checkpoint: the nearest shipped world's settings, with this folder's models."""
    if (folder / CONFIG_FILE).is_file():
        outline = Outline.read(folder)
        base = WORLDS_BY_WIDTH.get(outline.width, "flexar-113m")
        if outline.num_classes or outline.grid:
            base = "flexar-c2i" if outline.num_classes else "gridar-3b"
        env = {"guidance": outline.guidance} if outline.guidance else {}
        other_model = {} if WORLDS_BY_WIDTH.get(outline.width) == "flexar-3b" else {"published": None}
        return {"base": base, "options": {"prior": str(folder)}, "env": env, **other_model}
    if (folder / "model_index.json").is_file():
        return {"base": f"diffusers:{folder}"}
    settings = hub.read_json(folder / "config.json") if (folder / "config.json").is_file() else {}
    if "regularizer" in settings or "config" in settings:
        options = {"prior": None, "tokenizer": str(folder)}
        return {"base": "flexar-113m", "options": options, "env": {"prior": "uniform"}}
    if settings.get("model_type") in ("janus", "multi_modality"):
        large = settings.get("text_config", {}).get("hidden_size") == 4096
        return {"base": "janus-pro-7b" if large else "janus-pro-1b", "options": {"model": str(folder)}}
    raise SotoError(
        f"{folder} holds no world.yaml, no FlexAR config.yaml, no config.json of FlexTok or Janus, "
        "and no model_index.json of a diffusers pipeline."
    )


def locate(source: str, folder: Path) -> str:
    """Return a world file's `source` as a path if it is a folder, counting from `folder`, or else as it is."""
    path = folder / user_path(source)
    return str(path.resolve()) if source and path.is_dir() else source
