"""Tiny copies of the models that are released as PyTorch files. Each weight follows from its name and shape."""

import math
import zlib
from argparse import Namespace

import torch

from soto_env.models.checkpoint import empty_weights
from soto_env.models.infinity.network import Infinity
from soto_env.models.infinity.vae import build_decoder
from soto_env.models.llamagen.network import LlamaGen
from soto_env.models.llamagen.tokenizer import LlamaGenTokenizer
from soto_env.models.pickles import stored_shapes
from soto_env.models.semanticist.decoder import SlotDecoder
from soto_env.models.semanticist.prior import SlotPrior
from soto_env.models.titok.tokenizer import TiTok
from soto_env.randomness import normal
from soto_env.worlds.infinity import InfinityOptions
from soto_env.worlds.llamagen import LlamaGenOptions
from soto_env.worlds.registry import read_world_config
from soto_env.worlds.semanticist import SemanticistOptions
from soto_env.worlds.titok import TiTokOptions

SMALL = {"width": 32, "depth": 2, "heads": 2, "channels": [32, 64]}
SIZES = {
    "llamagen-c2i": SMALL | {"side": 3, "vocab_size": 64},
    "llamagen-t2i": SMALL | {"side": 3, "vocab_size": 64, "text_width": 24, "text_length": 12},
    "infinity-2b": SMALL | {"width": 64, "chunks": 2, "scales": 4, "bits": 4, "text_width": 24, "text_length": 12},
    "semanticist": {"width": 32, "depth": 2, "heads": 2, "length": 4, "slots": 6, "flow_width": 24, "flow_depth": 2}
    | {"decoder_width": 32, "decoder_depth": 2, "decoder_heads": 2, "latent_side": 4},
    "titok-l32": SMALL | {"side": 3, "vocab_size": 64, "length": 8},
    "one-d-piece": SMALL | {"side": 3, "vocab_size": 64, "length": 8},
}


def noise(name, *shape):
    return normal(torch.tensor([zlib.crc32(name.encode())]), shape)[0]


def weights(shapes):
    """Matrices keep the variance, gains are near 1, and biases near 0."""
    state = {}
    for name, shape in shapes.items():
        # TiTok's pixel codes are averaged, which would leave a nearly constant image for the norms to blow up.
        scale = 30 if name.startswith("pixel_quantize") else math.prod(shape[1:]) ** -0.5
        state[name] = (
            noise(name, *shape) * scale if len(shape) > 1 else noise(name, *shape) / 4 + name.endswith("weight")
        )
    return state


def layouts(base, sizes=None):
    """Return the names and shapes in each file of a shipped world, at its own size or at `sizes`."""
    config = read_world_config(base)
    values = config.options | {"network": config.options.get("network", {}) | (sizes or {})}
    with empty_weights():
        if config.family == "llamagen":
            options = LlamaGenOptions.parse(values)
            parts = {options.prior: LlamaGen(options.network), options.tokenizer: LlamaGenTokenizer(options.network)}
        elif config.family == "infinity":
            options = InfinityOptions.parse(values)
            vae = torch.nn.ModuleDict({"decoder": build_decoder(options.network)})
            parts = {options.transformer: Infinity(options.network), options.vae: vae}
        elif config.family == "semanticist":
            options = SemanticistOptions.parse(values)
            decoder = torch.nn.ModuleDict({"dit": SlotDecoder(options.network)})
            parts = {options.prior: SlotPrior(options.network), options.tokenizer: decoder}
        else:
            parts = {"pytorch_model.bin": TiTok(TiTokOptions.parse(values).network)}
    return {file: stored_shapes(part) for file, part in parts.items()}


def as_released(file, state):
    """Wrap tensors as their authors' training scripts do."""
    if file.startswith("infinity_vae"):
        wrapper = {name: "norm" if "norm" in name else "conv" for name in state}
        named = {"{}.{wrapper}.{}".format(*name.rsplit(".", 1), wrapper=wrapper[name]): state[name] for name in state}
        return {"vae": named | {"encoder.conv_in.conv.bias": torch.zeros(1)}}
    if file.endswith(".pt"):
        counter = {"quantize.codebook_used": torch.zeros(4)} if file.startswith("vq") else {}
        return {"model": state | counter, "args": Namespace(lr=0.1)}
    if file.endswith(".pkl"):
        return {f"_orig_mod.{name}": part for name, part in state.items()} | {"encoder2slot.bias": torch.zeros(1)}
    return state


def write_vae(folder):
    from diffusers import AutoencoderKL

    vae = AutoencoderKL(block_out_channels=(32,), latent_channels=16, scaling_factor=100.0)
    vae.load_state_dict(weights(stored_shapes(vae)))
    vae.save_pretrained(folder)
    return str(folder)


def write(base, folder, downloads, **sizes):
    """Write a tiny copy's files into `folder`, and return its world file."""
    folder.mkdir(exist_ok=True)
    sizes = SIZES[base] | sizes
    for file, shapes in layouts(base, sizes).items():
        torch.save(as_released(file, weights(shapes)), folder / file)
    more = {"text_encoder": str(downloads / "flan-t5-xl")} if "text_width" in sizes else {}
    if base == "semanticist":
        more = {"vae": write_vae(folder / "vae"), "flow_steps": 5}
    return {"base": base, "options": {"model": str(folder), "network": sizes, **more}}
