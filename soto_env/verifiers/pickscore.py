"""PickScore (Kirstain et al., 2023): CLIP ViT-H/14, tuned on people's choices between images."""

import torch

from soto_env import hub
from soto_env.models.loading import tokenizer_source
from soto_env.verifiers.backbones.embedding import PromptSimilarity
from soto_env.verifiers.backbones.preprocess import Preprocess
from soto_env.verifiers.backbones.transformers_models import FILES, load_dual_encoder
from soto_env.verifiers.spec import VerifierOptions

MODEL = "yuvalkirstain/PickScore_v1"
TOKENIZER = "laion/CLIP-ViT-H-14-laion2B-s32B-b79K"


class Options(VerifierOptions):
    """The cosine times the model's logit scale. `model` is a repository or folder, which may hold the tokenizer too."""

    model: str = MODEL

    def load(self, device: torch.device, dtype: torch.dtype) -> PromptSimilarity:
        folder = hub.fetch(self.model, FILES, licence="none stated; the code is MIT" if self.model == MODEL else None)
        tokenizer = tokenizer_source(folder, TOKENIZER)
        encoder = load_dual_encoder("pickscore", folder, tokenizer, Preprocess(floor_offset=True), device, dtype)
        return PromptSimilarity(encoder, scale=encoder.logit_scale)
