"""Random checkpoints in the released layouts, which both sides load. The test suite's configs give the wiring."""

import json
import math
import re
import shutil
from pathlib import Path
from typing import Any, TypeVar

import torch
from omegaconf import OmegaConf
from safetensors.torch import load_file, save_file
from torch import nn

from benchmarks.presets import PROMPT, Shapes
from soto_env.models.checkpoint import empty_weights
from soto_env.models.flexar import FlexAR, read_release, save_flexar
from soto_env.models.flextok import FlexTok, read_flextok, save_flextok
from soto_env.models.flextok.decoder import Decoder, Timing
from soto_env.models.flextok.encoder import Encoder
from soto_env.models.flextok.vae import VAE
from soto_env.models.linear import freeze
from soto_env.verifiers import image_reward
from soto_env.verifiers.backbones import blip

GOLDEN = Path(__file__).resolve().parent.parent / "tests" / "golden"
T5_XL = {"d_model": 2048, "d_kv": 64, "d_ff": 5120, "num_layers": 24, "num_heads": 32}
TEXT_LENGTH = 32  # What the reference pads prompts to. The real length is unknown, and a longer one would slow it.
WORDS = sorted(set(PROMPT.split()))

M = TypeVar("M", bound=nn.Module)


def write_weights(shapes: Shapes, folder: Path) -> None:
    """Fill `folder`, unless it holds these shapes already."""
    stamp, contents = folder / "shapes.txt", f"{shapes} at {folder}"  # The configs name each other by path.
    if stamp.is_file() and stamp.read_text() == contents:
        return
    stamp.unlink(missing_ok=True)
    for name, write in [("t5", _t5), ("tokenizer", _tokenizer), ("prior", _prior), ("verifier", write_verifier)]:
        (folder / name).mkdir(parents=True, exist_ok=True)
        write(shapes, folder / name)
    stamp.write_text(contents)


def filled(module: M, device: torch.device | str = "cpu") -> M:
    """Give a module on the meta device weights that keep the variance, so that every layer shows in the output."""
    generator = torch.Generator(device).manual_seed(0)
    freeze(module.to_empty(device=device))
    for name, weight in module.named_parameters():
        bound = math.sqrt(3 / weight[0].numel()) if weight.ndim > 1 else 0.1
        weight.uniform_(-bound, bound, generator=generator)
        if weight.ndim == 1 and name.endswith("weight"):  # A norm's gain.
            weight.add_(1)
    return module


def _t5(shapes: Shapes, folder: Path) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import T5Config, T5EncoderModel

    vocabulary = {word: index for index, word in enumerate(["<pad>", "</s>", "<unk>", *WORDS])}
    config = T5Config(vocab_size=len(vocabulary), feed_forward_proj="gated-gelu", **T5_XL | shapes.t5)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        T5EncoderModel(config).save_pretrained(folder)
    words = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    words.save(str(folder / "tokenizer.json"))
    _write_json(folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>"})


def _tokenizer(shapes: Shapes, folder: Path) -> None:
    tree = json.loads((GOLDEN / "flextok-tiny" / "config.json").read_text())
    for part, depth in [("encoder", 1), ("decoder", shapes.decoder_depth)]:  # A search never runs the encoder.
        sizes = {"dim": 64 * depth, "depth": depth, "head_dim": 64, "frequency_embedding_size": 256}
        sizes |= {"n_min": shapes.length, "n_max": shapes.length, "use_act_checkpoint": False}
        for node in tree[part]["module_dict"].values():
            node |= {key: value for key, value in sizes.items() if key in node}
            if "max_sizes" in node:
                node["max_sizes"] = [shapes.length] if len(node["max_sizes"]) == 1 else [shapes.side] * 2
    tree["regularizer"]["levels"] = shapes.levels
    tree["vae"]["hf_hub_path"] = str(folder / "vae")
    tree["vae_arch"] = {"block_out_channels": (128, 256, 512, 512), "layers_per_block": 2, "norm_num_groups": 32}
    tree["vae_arch"] |= shapes.vae
    _write_json(folder / "config.json", tree)

    config = read_flextok(folder)
    with empty_weights():
        decoder, timing, encoder = Decoder(config), Timing(config), Encoder(config)
    vae = filled(VAE(config.latent_shape, tree["vae"]["scaling_factor"], **tree["vae_arch"]))
    vae.vae.save_pretrained(folder / "vae")
    save_flextok(FlexTok(filled(decoder), filled(timing), vae, lambda: filled(encoder)), folder, tree=tree)
    flow = (folder / "model.safetensors").replace(folder / "flow.safetensors")
    save_file(load_file(flow) | vae.state_dict(prefix="vae."), folder / "model.safetensors")
    flow.unlink()


def _prior(shapes: Shapes, folder: Path) -> None:
    tree: Any = OmegaConf.load(GOLDEN / "flexar-tiny" / "config.yaml")
    depth, models, grid = shapes.prior_depth, tree.model.meta_model.models, [shapes.length, 1]
    tree.constants = {"embed_dim": 64 * depth, "num_heads": depth, "codebook_size": math.prod(shapes.levels)}
    tree.decode, tree.generation.num_keep_tokens = {"vae_image_sizes": 2 * shapes.side}, shapes.length
    models.ar_image_model.trunk.num_blocks, models.ar_image_model.preprocessor.token_grid_size = depth, grid
    models.text_encoder.mlp.text_dim = (T5_XL | shapes.t5)["d_model"]
    models.text_encoder.t5_embedder.update(
        hf_hub_path=str(folder.with_name("t5")), encoder_seqlen_max=TEXT_LENGTH, decoder_seqlen=shapes.length
    )
    models.image_tokenizer = {
        "_target_": "flextok_ar.model.integration.ImageResamplerTokenizer",
        "model_id": str(folder.with_name("tokenizer")),
        "token_grid_size": grid,
    }
    OmegaConf.save(tree, folder / "config.yaml")
    with empty_weights():
        model = FlexAR(read_release(folder).config)
    save_flexar(filled(model), folder)
    OmegaConf.save(tree, folder / "config.yaml")  # The writer's own config leaves out the reference's wiring.


def write_verifier(shapes: Shapes, folder: Path) -> None:
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    config = {"vision": blip.VISION | shapes.vision, "text": blip.TEXT | shapes.text}
    with empty_weights():
        network = blip.BlipNetwork(image_reward.head, config)
    state = filled(network).state_dict()
    released = {
        re.sub(r"\.(blocks|layer)\.\d+\.", rf".\1.{layer}.", name)
        for name in load_file(GOLDEN / "imagereward-tiny" / "weights.safetensors")
        for layer in range(len(network.vision.encoder.layers))  # BERT has no more.
    }
    torch.save(
        {name: state[own] for name in released if (own := blip.rename(name)) in state}, folder / "ImageReward.pt"
    )
    _write_json(folder / "config.json", config)
    _write_json(folder / "med_config.json", config["text"] | {"is_decoder": False, "add_cross_attention": True})
    (folder / "vocab.txt").write_text("\n".join(vocabulary))
    (folder / "bert-base-uncased").mkdir(exist_ok=True)  # The package looks for its tokenizer under this name.
    shutil.copy(folder / "vocab.txt", folder / "bert-base-uncased")


def _write_json(path: Path, contents: dict[str, Any]) -> None:
    path.write_text(json.dumps(contents))
