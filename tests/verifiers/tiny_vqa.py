"""Tiny random image-text models in their released layouts, with a tokenizer that has a few words."""

import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

WORDS = ["Yes", " Yes", "yes", " yes", "two", " two", " Two"]
TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION = TOWER | {"image_size": 32, "patch_size": 8}


def tokenizer(**markers):
    """Every other word is spelt byte by byte."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *(word.replace(" ", "Ġ") for word in WORDS)]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, [], ignore_merges=True))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<bos>", eos_token="<end>", pad_token="<pad>", extra_special_tokens=markers
    )


def template(image, reply):
    return "<bos>User: " + image + "{{ messages[0].content[1].text }}<end>{{ " + repr(reply) + " }}"


def text(words):
    return TOWER | {"vocab_size": len(words), "intermediate_size": 1024, "num_key_value_heads": 1, "head_dim": 16}


def qwen():
    """Positions have three axes, and image features also enter later layers."""
    words = tokenizer(
        image_token="<|image_pad|>",
        video_token="<|video_pad|>",
        vision_start_token="<|vision_start|>",
        vision_end_token="<|vision_end|>",
    )
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
    config = hf.Qwen3VLConfig(
        text_config=text(words) | {"rope_parameters": rope},
        vision_config=vision | {"patch_size": 8, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]},
        tie_word_embeddings=True,
        **{
            name: getattr(words, name)
            for name in (f"{k}_token_id" for k in ("image", "video", "vision_start", "vision_end"))
        },
    )
    images = hf.Qwen2VLImageProcessor(patch_size=8, size={"shortest_edge": 32 * 32, "longest_edge": 64 * 64})
    chat = template("<|vision_start|><|image_pad|><|vision_end|>", "assistant\n")
    processor = hf.Qwen3VLProcessor(images, words, hf.Qwen3VLVideoProcessor(), chat_template=chat)
    return hf.Qwen3VLForConditionalGeneration(config), processor


def llava():
    """An answer starts with a space."""
    words = tokenizer(image_token="<image>")
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**VISION),
        text_config=hf.LlamaConfig(**text(words)),
        image_token_id=words.image_token_id,
    )
    processor = hf.LlavaProcessor(
        hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        words,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template("<image>\n", "Assistant:"),
    )
    return hf.LlavaForConditionalGeneration(config), processor


def gemma():
    """The image's tokens attend both ways, and a layer has a sliding window."""
    words = tokenizer(image_token="<soft>", boi_token="<start_of_image>", eoi_token="<end_of_image>")
    layers = {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
    config = hf.Gemma3Config(
        text_config=text(words) | layers,
        vision_config=VISION,
        mm_tokens_per_image=4,
        **{f"{kind}_token_index": getattr(words, f"{kind}_token_id") for kind in ("image", "boi", "eoi")},
    )
    images, chat = hf.Gemma3ImageProcessor(size={"height": 32, "width": 32}), template("<start_of_image>", "model\n")
    return hf.Gemma3ForConditionalGeneration(config), hf.Gemma3Processor(images, words, chat, image_seq_length=4)


BUILDERS = {build.__name__: build for build in (qwen, llava, gemma)}


def write(name, folder):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model, processor = BUILDERS[name]()
        for parameter in model.parameters():  # The library's initial weights give the same output for any input.
            if parameter.ndim > 1:
                parameter.data.normal_(std=parameter[0].numel() ** -0.5)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)
