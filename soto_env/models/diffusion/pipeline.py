"""Reading a diffusers pipeline from a repository or folder. No class or code that its files name is ever imported."""

from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import torch

from soto_env import hub
from soto_env.errors import SotoError
from soto_env.models.diffusion.denoisers import LatentDenoiser, PixelDenoiser
from soto_env.models.diffusion.schedule import Prediction, Schedule, spaced_timesteps
from soto_env.models.linear import freeze
from soto_env.models.loading import check_report, load_pretrained, load_tokenizer, reading

INDEX = "model_index.json"
UNCONDITIONAL = ("DDPMPipeline", "DDIMPipeline", "PNDMPipeline")
STABLE_DIFFUSION = "StableDiffusionPipeline"
WEIGHTS = ("diffusion_pytorch_model.safetensors", "diffusion_pytorch_model.bin")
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
        last = len(scheduler.alphas_cumprod) - 1
        first = last if first is None else first
        if not steps <= first <= last:
            raise SotoError(f"For {steps} steps the first timestep must be from {steps} to {last}, got {first}.")
        clip = config.get("clip_sample_range", 1.0) if config.get("clip_sample", True) and not latent else None
        return Schedule(scheduler.alphas_cumprod.to(device), spaced_timesteps(steps, first, power), prediction, clip)

    def load_denoiser(self, device: torch.device, dtype: torch.dtype) -> PixelDenoiser:
        from diffusers import AutoencoderKL, UNet2DConditionModel, UNet2DModel

        latent, path = self.reads_prompts, self._file("unet/config.json", "config.json")
        config = hub.read_json(path)
        channels = [hub.read_json(self._file("vae/config.json")).get("latent_channels", 4)] if latent else [1, 3]
        if extra := [key for key in EXTRA_INPUTS if config.get(key)]:
            raise SotoError(f"{path} sets {extra[0]}, so its U-Net needs more than noise and a prompt.")
        if (found := config.get("in_channels")) not in channels:
            raise SotoError(f"{path} must have {' or '.join(map(str, channels))} input channels, got {found!r:.20}.")
        if not latent:
            return PixelDenoiser(self._load(UNet2DModel, "unet/" * (path.parent.name == "unet"), device, dtype))

        from transformers import CLIPTextModel

        names = ("tokenizer_config.json", ("tokenizer.json", "vocab.json"))
        optional = ["tokenizer/merges.txt", "tokenizer/special_tokens_map.json"]
        root = hub.fetch(self._source, _under("tokenizer/", *names), optional=optional, licence=self._licence)
        hub.fetch(self._source, _under("text_encoder/", "config.json", hub.WEIGHTS), licence=self._licence)
        return LatentDenoiser(
            self._load(UNet2DConditionModel, "unet/", device, dtype),
            self._load(AutoencoderKL, "vae/", device, dtype),
            load_pretrained(CLIPTextModel, root / "text_encoder", device, dtype),
            load_tokenizer(root / "tokenizer"),
        )

    def _file(self, *names: str) -> Path:
        """Fetch the first of `names` that exists. Early pipelines keep every file at the top."""
        return hub.fetch_file(self._source, names, licence=self._licence)

    def _load(self, kind: Any, prefix: str, device: torch.device, dtype: torch.dtype) -> Any:
        folder = hub.fetch(self._source, _under(prefix, "config.json", WEIGHTS), licence=self._licence) / prefix
        with reading(folder), torch.random.fork_rng(devices=[]):
            model, report = kind.from_pretrained(
                folder,
                use_safetensors=(folder / WEIGHTS[0]).is_file(),
                torch_dtype=dtype,
                local_files_only=True,
                low_cpu_mem_usage=False,
                output_loading_info=True,
            )
        check_report(folder, report)
        freeze(model)
        return model.to(device)


def _under(prefix: str, *files: hub.File) -> list[hub.File]:
    return [tuple(prefix + name for name in ([file] if isinstance(file, str) else file)) for file in files]
