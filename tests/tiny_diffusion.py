"""Tiny diffusers pipelines with random weights, in the layouts of the released ones."""

import json
import string

import torch
import yaml

BLOCKS = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}


def write_ddpm(folder, **scheduler):
    """An unconditional model of 8 x 8 pixels."""
    from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel

    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        unet = UNet2DModel(sample_size=8, **blocks, **BLOCKS)
    # Few timesteps keep the signal high, so that a random network's predictions are not all clipped.
    DDPMPipeline(unet, DDPMScheduler(**{"num_train_timesteps": 40} | scheduler)).save_pretrained(folder)
    return folder


def write_stable_diffusion(folder, **scheduler):
    """A model of 16 x 16 pixels that reads its prompt a letter at a time."""
    from diffusers import AutoencoderKL, PNDMScheduler, StableDiffusionPipeline, UNet2DConditionModel
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

    letters = [letter + end for letter in string.ascii_lowercase + "." for end in ("", "</w>")]
    vocabulary = {word: index for index, word in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    text = {"vocab_size": len(vocabulary), "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "max_position_embeddings": 24, "bos_token_id": 0, "eos_token_id": 1}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        unet = UNet2DConditionModel(
            sample_size=8,
            down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
            up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
            cross_attention_dim=16,
            attention_head_dim=2,
            **BLOCKS,
        )
        vae = AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 2, up_block_types=("UpDecoderBlock2D",) * 2, **BLOCKS
        )
        text_encoder = CLIPTextModel(CLIPTextConfig(**text))
    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
    StableDiffusionPipeline(
        vae=vae,
        text_encoder=text_encoder,
        tokenizer=CLIPTokenizer(vocab=vocabulary, merges=[], model_max_length=24),
        unet=unet,
        scheduler=PNDMScheduler(**betas, skip_prk_steps=True, steps_offset=1, **scheduler),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder)
    return folder


def write_world(folder, write=write_ddpm, steps=6, **settings):
    """A world's folder: a pipeline, and a world.yaml that keeps it small. It has no judge."""
    write(folder / "pipeline")
    options = {"steps": steps, "codebook_size": 96, "feature_size": 2}
    world = {"base": "diffusers:pipeline", "options": options, "judge": None, "micro_batch": 8, "max_rows": 1024}
    (folder / "world.yaml").write_text(yaml.safe_dump(world | settings))
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
