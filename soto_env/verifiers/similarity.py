"""CLIP, SigLIP and any other dual encoder: the cosine of image and prompt."""

import torch

from soto_env import hub
from soto_env.verifiers.backbones import open_clip_models, transformers_models
from soto_env.verifiers.backbones.embedding import DualEncoder, PromptSimilarity
from soto_env.verifiers.backbones.open_clip_models import OpenClip
from soto_env.verifiers.spec import VerifierOptions

CLIP = "timm/vit_base_patch16_clip_224.openai"
SIGLIP = "google/siglip-base-patch16-224"
LICENCES = {CLIP: "MIT, as OpenAI's CLIP code", SIGLIP: "Apache-2.0", "timm/ViT-B-16-SigLIP": "Apache-2.0"}


class DualEncoderOptions(VerifierOptions):
    """The cosine under any dual encoder.

    Attributes:
        model: A repository or folder in open_clip's or transformers' format. With `pretrained`, an open_clip name.
        pretrained: One of open_clip's tags, such as `laion2b_s34b_b79k`.
        tokenizer: A repository or folder with a transformers tokenizer to use instead of the model's.
    """

    model: str
    pretrained: str | None = None
    tokenizer: str | None = None

    def load(self, device: torch.device, dtype: torch.dtype) -> PromptSimilarity:
        return PromptSimilarity(self.encoder(device, dtype))

    def encoder(self, device: torch.device, dtype: torch.dtype) -> DualEncoder:
        """Load the model with the library whose format it has."""
        if self.pretrained:
            return OpenClip.from_tag(self.model, self.pretrained).dual_encoder(
                self.model, device, dtype, self.tokenizer
            )
        licence = LICENCES.get(self.model)
        config = hub.fetch_file(self.model, (open_clip_models.CONFIG, "config.json"), licence=licence)
        if "model_type" not in hub.read_json(config):  # The cache may hold only timm's own config.json.
            return OpenClip.fetch(self.model, licence).dual_encoder(self.model, device, dtype, self.tokenizer)
        folder = hub.fetch(self.model, [*transformers_models.FILES, transformers_models.PROCESSOR], licence=licence)
        preprocess = transformers_models.read_preprocess(folder)
        tokenizer = self.tokenizer or self.model
        return transformers_models.load_dual_encoder(self.model, folder, tokenizer, preprocess, device, dtype)


class SiglipOptions(DualEncoderOptions):
    """The cosine under SigLIP. Its sigmoid would be flat on the blurred images of short prefixes."""

    model: str = SIGLIP


class ClipOptions(DualEncoderOptions):
    """CLIPScore (Hessel et al., 2021): 2.5 max(cosine, 0)."""

    model: str = CLIP

    def load(self, device: torch.device, dtype: torch.dtype) -> PromptSimilarity:
        return PromptSimilarity(self.encoder(device, dtype), scale=2.5, floor=0.0)
