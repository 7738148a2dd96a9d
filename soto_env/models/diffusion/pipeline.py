"""Reading a diffusers pipeline from a repository or folder. No class or code that its files name is ever imported."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import torch
from torch import nn

from soto_env import hub
from soto_env.errors import SotoError
from soto_env.models.diffusion.denoisers import LatentDenoiser, PixelDenoiser, Shape
from soto_env.models.diffusion.schedule import Prediction, Schedule, spaced_timesteps
from soto_env.models.linear import freeze
from soto_env.models.loading import check_report, load_pretrained, load_tokenizer, reading

INDEX = "model_index.json"
UNCONDITIONAL = ("DDPMPipeline", "DDIMPipeline", "PNDMPipeline")
STABLE_DIFFUSION = "StableDiffusionPipeline"
WEIGHTS = tuple(f"diffusion_pytorch_model.{ending}" for ending in ("safetensors", "safetensors.index.json", "bin"))
BETA_KEYS = (
    "num_train_timesteps",
    "beta_start",
    "beta_end",
    "beta_schedule",
    "trained_betas",
    "rescale_betas_zero_snr",
)
# U-Nets with any of these need an input that a prompt cannot give.
EXTRA_INPUTS = ("addition_embed_type", "class_embed_type", "num_class_embeds", "time_cond_proj_dim")


class Pipeline:
    """An unconditional DDPM pipeline, or one with Stable Diffusion's layout. Files are fetched when first needed."""

    def __init__(self, source: str, licence: str | None = None) -> None:
        if not source.strip() or Path(source).is_file():
            raise SotoError(f"A pipeline is a repository, or a folder that holds {INDEX}; got {source!r}.")
        self._source, self._licence = source, licence

    @cached_property
    def reads_prompts(self) -> bool:
        """Whether it is Stable Diffusion. Any other layout is refused here, before a weight is downloaded."""
        kind = hub.read_json(self._file(INDEX)).get("_class_name")
        if kind not in (*UNCONDITIONAL, STABLE_DIFFUSION):
            raise SotoError(
                f"{self._source} is a {kind!s:.80}, which is not supported. "
                f"These are: {', '.join(UNCONDITIONAL)} and {STABLE_DIFFUSION}."
            )
        return kind == STABLE_DIFFUSION

    def load_schedule(self, steps: int, first: int | None, power: float, device: torch.device) -> Schedule:
        """Return the model's own noise schedule, visited at `spaced_timesteps`. By default `first` is its last."""
        from diffusers import DDPMScheduler

        latent, path = self.reads_prompts, self._file("scheduler/scheduler_config.json", "scheduler_config.json")
        config = hub.read_json(path)
        prediction = config.get("prediction_type", "epsilon")
        if "beta_schedule" not in config or config.get("thresholding") or prediction not in get_args(Prediction):
            raise SotoError(f"{path} must give a DDPM's betas and prediction type, without dynamic thresholding.")
        with reading(path):
            scheduler = DDPMScheduler(**{k: v for k, v in config.items() if k in BETA_KEYS})
            clips = config.get("clip_sample", True) and not latent
            clip = float(config.get("clip_sample_range", 1)) if clips else None
        last = len(scheduler.alphas_cumprod) - 1
        first = last if first is None else first
        if steps > last:
            raise SotoError(f"{self._source} allows at most {last} steps, got {steps}.")
        if not steps <= first <= last:
            raise SotoError(f"For {steps} steps the first timestep must be from {steps} to {last}, got {first}.")
        schedule = Schedule(
            scheduler.alphas_cumprod.to(device), spaced_timesteps(steps, first, power), prediction, clip
        )
        if not schedule.is_finite():
            raise SotoError(f"The betas in {path} leave no signal at timestep {first}. Lower options.first_timestep.")
        return schedule

    @cached_property
    def shape(self) -> Shape:
        """The shape of a sample, in pixels or latents. A U-Net that cannot be sampled is refused here."""
        latent, path = self.reads_prompts, self._unet_config
        config = hub.read_json(path)
        channels = [hub.read_json(self._file("vae/config.json")).get("latent_channels", 4)] if latent else [1, 3]
        if extra := [key for key in EXTRA_INPUTS if config.get(key)]:
            raise SotoError(f"{path} sets {extra[0]}, so its U-Net needs more than noise and a prompt.")
        if (found := config.get("in_channels")) not in channels:
            raise SotoError(f"{path} must have {' or '.join(map(str, channels))} input channels, got {found!r:.20}.")
        match config.get("sample_size"):
            case int(side) if side > 0:
                # Early releases of Stable Diffusion say 32 for 64, and diffusers corrects them likewise.
                if latent and re.match(r"0\.[0-8]\.", str(config.get("_diffusers_version"))):
                    side = max(side, 64)
                return found, side, side
            case [int(height), int(width)] if height > 0 and width > 0:
                return found, height, width
            case size:
                raise SotoError(f"{path} must give sample_size as a side, or a height and width, got {size!r:.20}.")

    def outline(self) -> nn.Module:
        """Return the networks on the meta device, from their configs alone."""
        from diffusers import AutoencoderKL, UNet2DConditionModel, UNet2DModel

        builders = {self._unet_config: (UNet2DConditionModel if self.reads_prompts else UNet2DModel).from_config}
        if self.reads_prompts:
            from transformers import CLIPTextConfig, CLIPTextModel

            builders[self._file("vae/config.json")] = AutoencoderKL.from_config
            builders[self._file("text_encoder/config.json")] = lambda config: CLIPTextModel(CLIPTextConfig(**config))
        networks = nn.ModuleList()
        for path, build in builders.items():
            with reading(path), torch.device("meta"):
                networks.append(build(hub.read_json(path)))
        return networks

    def load_denoiser(self, device: torch.device, dtype: torch.dtype) -> PixelDenoiser:
        from diffusers import AutoencoderKL, UNet2DConditionModel, UNet2DModel

        shape, path = self.shape, self._unet_config
        if not self.reads_prompts:
            unet = self._load(UNet2DModel, "unet/" * (path.parent.name == "unet"), device, dtype)
            with reading(path):  # Counting FLOPs runs the network, which fails on a size that it cannot halve.
                return PixelDenoiser(unet, shape)

        from transformers import CLIPTextModel

        names = ("tokenizer_config.json", ("tokenizer.json", "vocab.json"))
        optional = ["tokenizer/merges.txt", "tokenizer/special_tokens_map.json"]
        root = hub.fetch(self._source, _under("tokenizer/", *names), optional=optional, licence=self._licence)
        text = self._weights("text_encoder/", hub.WEIGHTS, "model.fp16.safetensors")
        parts = (
            self._load(AutoencoderKL, "vae/", device, dtype),
            load_pretrained(CLIPTextModel, text.parent, device, dtype, _variant(text)),
            load_tokenizer(root / "tokenizer"),
        )
        unet = self._load(UNet2DConditionModel, "unet/", device, dtype)
        with reading(path):
            return LatentDenoiser(unet, shape, *parts)

    @cached_property
    def _unet_config(self) -> Path:
        return self._file("unet/config.json", "config.json")

    def _file(self, *names: str) -> Path:
        """Fetch the first of `names` that exists. Early pipelines keep every file at the top."""
        return hub.fetch_file(self._source, names, licence=self._licence)

    def _weights(self, prefix: str, names: Sequence[str], half: str) -> Path:
        """Fetch a network's config and weights, and return the file of the weights.

        Only a folder may have `half` instead. For a repository, results would depend on what the hub's cache holds.
        """
        names = (*names, half) if Path(self._source).is_dir() else tuple(names)
        folder = hub.fetch(self._source, _under(prefix, "config.json", names), licence=self._licence) / prefix
        return next(folder / name for name in names if (folder / name).is_file())

    def _load(self, kind: Any, prefix: str, device: torch.device, dtype: torch.dtype) -> Any:
        weights = self._weights(prefix, WEIGHTS, "diffusion_pytorch_model.fp16.safetensors")
        with reading(folder := weights.parent), torch.random.fork_rng(devices=[]):
            model, report = kind.from_pretrained(
                folder,
                use_safetensors=".safetensors" in weights.suffixes,
                variant=_variant(weights),
                torch_dtype=dtype,
                local_files_only=True,
                low_cpu_mem_usage=False,
                output_loading_info=True,
            )
        check_report(folder, report)
        freeze(model)
        return model.to(device)


def _variant(weights: Path) -> str | None:
    return "fp16" if ".fp16" in weights.suffixes else None


def _under(prefix: str, *files: hub.File) -> list[hub.File]:
    return [tuple(prefix + name for name in ([file] if isinstance(file, str) else file)) for file in files]
