"""Score a job with the `image-reward` package. `image_reward.py` runs this in the package's own environment."""

import importlib
import json
import sys
from pathlib import Path
from types import ModuleType

import torch

# The package imports OpenAI's `clip` without declaring it. Only its CLIP and aesthetic scorers use it.
sys.modules["clip"] = ModuleType("clip")
package = importlib.import_module("ImageReward")
blip = importlib.import_module("ImageReward.models.BLIP.blip_pretrain")
vit = importlib.import_module("ImageReward.models.BLIP.vit")

# The text width stays at 768, which the package fixes for its head.
SMALL = {
    "vision": {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 3, "num_attention_heads": 4},
    "text": {"encoder_hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2},
}


def small_vit(name, image_size, *_):
    sizes = SMALL["vision"]
    width, depth, heads = sizes["hidden_size"], sizes["num_hidden_layers"], sizes["num_attention_heads"]
    return vit.VisionTransformer(image_size, patch_size=16, embed_dim=width, depth=depth, num_heads=heads), width


def write_random_weights(path, med_config):
    """Save weights that are large enough for every layer to matter, as the package's own initial ones are not."""
    generator = torch.Generator().manual_seed(0)
    model = package.ImageReward(med_config)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            parameter.data = noise * parameter[0].numel() ** -0.5
        else:
            parameter.data = 0.1 * noise + name.endswith("weight")  # The only flat weights are the norms' gains.
    torch.save(model.state_dict(), path)
    path.with_name("config.json").write_text(json.dumps(SMALL))


def main(folder):
    job = json.loads((folder / "job.json").read_text())
    weights, med_config = Path(job["weights"]), folder / "med_config.json"
    text = {"vocab_size": 30524, "add_cross_attention": True}  # The released settings are otherwise BERT-base's.
    med_config.write_text(json.dumps(text | (SMALL["text"] if job["random"] else {})))
    if job["random"]:
        blip.create_vit = small_vit
        write_random_weights(weights, str(med_config))
    model = package.load(str(weights), device="cpu", med_config=str(med_config))
    scores = {image: [model.score(prompt, image) for prompt in job["prompts"]] for image in job["images"]}
    (folder / "scores.json").write_text(json.dumps(scores))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
