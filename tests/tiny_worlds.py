"""Tiny checkpoints with random weights, in the layouts of the released repositories."""

import json
import shutil
from pathlib import Path

import torch
import yaml

from soto_env.models.flexar import FlexAR, FlexARConfig, save_flexar
from soto_env.models.janus.prior import MARKERS

GOLDEN = Path(__file__).parent / "golden"
WORDS = "a photo of red blue car dog two cat left kite".split()  # noqa: SIM905
LEVELS = [4, 4, 4, 2, 2, 2]
VOCAB_SIZE = 512


def word_tokenizer(special):
    from tokenizers import Tokenizer, models, pre_tokenizers

    vocabulary = {word: index for index, word in enumerate([*special, "<unk>", ":", *WORDS])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(special)
    return tokenizer


def write_t5(folder):
    from tokenizers import processors
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"vocab_size": 32, "d_model": 24, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    model = T5ForConditionalGeneration(T5Config(**sizes, feed_forward_proj="gated-gelu"))
    model.save_pretrained(folder, max_shard_size="8KB")  # Flan-T5-XL comes in shards, with its decoder.
    tokenizer = word_tokenizer(["<pad>", "</s>"])
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_tokenizer(folder, golden):
    """Copy a golden tokenizer, with a smaller vocabulary."""
    folder.mkdir()
    shutil.copy(GOLDEN / golden / "model.safetensors", folder)
    config = json.loads((GOLDEN / golden / "config.json").read_text())
    config["regularizer"]["levels"] = LEVELS
    (folder / "config.json").write_text(json.dumps(config))


def write_prior(folder, tokenizer, grid, text_model="google/flan-t5-xl", **sizes):
    sizes = {"vocab_size": VOCAB_SIZE, "max_length": grid[0] * grid[1], "width": 16, "mlp_width": 32} | sizes
    save_flexar(FlexAR(FlexARConfig(depth=1, heads=2, **sizes)), folder, text_model=text_model, text_length=32)
    tree = yaml.safe_load((folder / "config.yaml").read_text())
    tree["model"]["meta_model"]["models"]["image_tokenizer"] = {"model_id": tokenizer, "token_grid_size": list(grid)}
    tree |= {"decode": {"vae_image_sizes": 6}, "generation": {"cfg_factor": 2.0}}
    (folder / "config.yaml").write_text(yaml.safe_dump(tree))


def write_janus(folder):
    from transformers import JanusConfig, JanusForConditionalGeneration

    text = {"model_type": "llama", "vocab_size": 32, "hidden_size": 32, "intermediate_size": 48}
    text |= {"num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.3}
    vision = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 6, "patch_size": 2}
    vq = {"num_embeddings": 200, "latent_channels": 32, "base_channels": 32, "channel_multiplier": [1, 1]}
    vq |= {"num_res_blocks": 1, "projection_dim": 32, "image_token_embed_dim": 32, "initializer_range": 0.1}
    config = JanusConfig(text_config=text, vision_config=vision | {"projection_dim": 32}, vq_config=vq)
    JanusForConditionalGeneration(config).save_pretrained(folder, max_shard_size="300KB")
    word_tokenizer([*MARKERS, "<|User|>", "<|Assistant|>"]).save(str(folder / "tokenizer.json"))


def write_all(root):
    """Fill `root` as a user's downloads would: each repository in a folder of its own name."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        write_t5(root / "flan-t5-xl")
        write_tokenizer(root / "flextok", "flextok-tiny")
        write_tokenizer(root / "gridtok", "gridtok-tiny")
        write_prior(root / "flexar", "owner/flextok", (16, 1), text_width=24)
        write_prior(root / "gridar", "owner/gridtok", (3, 3), text_width=24)
        write_prior(root / "c2i", "owner/flextok", (16, 1), num_classes=1000)
        write_janus(root / "janus")
    names = {index: f"thing{index}" for index in range(1000)} | {207: "golden retriever"}
    (root / "names").mkdir()
    (root / "names" / "config.json").write_text(json.dumps({"id2label": names}))
    return root


class Brightness:
    flops = 1.0

    def score(self, images, tasks):
        return images.mean((1, 2, 3))
