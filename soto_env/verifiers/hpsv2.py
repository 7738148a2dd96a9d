"""Human Preference Score v2.1 (Wu et al., 2023): open_clip's ViT-H/14, tuned on people's rankings of images."""

import torch

from soto_env import hub
from soto_env.verifiers.backbones.embedding import PromptSimilarity
from soto_env.verifiers.backbones.open_clip_models import CONFIG, OpenClip
from soto_env.verifiers.spec import VerifierOptions

MODEL = "xswu/HPSv2"
FILE = "HPS_v2.1_compressed.pt"
ARCHITECTURE = "ViT-H-14"


class Options(VerifierOptions):
    """The cosine. `model` is a repository, folder or file; an `open_clip_config.json` there sets another size."""

    model: str = MODEL

    def load(self, device: torch.device, dtype: torch.dtype) -> PromptSimilarity:
        weights = hub.fetch_file(self.model, FILE, licence="Apache-2.0" if self.model == MODEL else None)
        import open_clip

        if weights.with_name(CONFIG).is_file():
            model = OpenClip.beside(weights)
        else:
            model = OpenClip(open_clip.get_model_config(ARCHITECTURE), {}, weights)
        return PromptSimilarity(model.padded().dual_encoder("hpsv2", device, dtype))
