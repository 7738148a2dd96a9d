"""FlexTok and its grid twin."""

from soto_env.models.flextok.config import FlexTokConfig, TrunkConfig
from soto_env.models.flextok.release import load_flextok, read_flextok, save_flextok
from soto_env.models.flextok.tokenizer import Codec, FlexTok

__all__ = ["Codec", "FlexTok", "FlexTokConfig", "TrunkConfig", "load_flextok", "read_flextok", "save_flextok"]
