"""From the Hydra tree of a released FlexAR to a `FlexARConfig`.

Head counts, norms and activations leave no trace in the tensors, so whatever is not understood here is refused.
Defaults are those of the classes that the tree names, in apple/ml-l3m and EPFL-VILAB/search-over-tokens.
"""

import math
from typing import Any

from soto_env.models.flexar.config import Activation, FlexARConfig, Norm
from soto_env.models.hydra import Node

_SEPARATE = ("q_proj", "k_proj", "v_proj")
ATTENTION_TENSORS = {
    "EfficientAttention": (("qkv",), "proj"),
    "HFAttention": (_SEPARATE, "o_proj"),
    "GenericAttention": (_SEPARATE, "proj"),
}
"""For each self-attention class, the names of its input projections and of its output projection."""


def read_network(models: Node) -> tuple[FlexARConfig, str]:
    """Read `model.meta_model.models`. Return the config and the self-attention class."""
    model, text = models.child("ar_image_model"), models.optional("text_encoder")
    model.target(["MetaModel"])
    fields = _preprocessor(model.child("preprocessor"), text=text is not None)
    width = fields["width"]

    trunk = model.child("trunk")
    trunk.target(["TransformerDecoder" if text else "Transformer"])
    trunk.expect("embed_dim", width)
    if block := trunk.optional("block"):
        block.target(["DecoderBlock" if text else "Block"])
    attention = trunk.child("self_attn_target" if text else "attn_target")
    # GenericAttention would mistake the text's mask for its own.
    kind = attention.target([name for name in ATTENTION_TENSORS if not (text and name == "GenericAttention")])
    fields |= _self_attention(attention, kind, width) | _mlp(trunk, width, text=text is not None)
    if text:
        fields |= _cross_attention(trunk.child("cross_attn_target"), width, fields["heads"]) | _text(text, trunk, width)

    if postprocessor := model.optional("postprocessor"):
        wrapped = postprocessor.target(["Identity", "GenericBlock"]) == "GenericBlock"
        (postprocessor.child("module") if wrapped else postprocessor).target(["Identity"])
    head = model.child("head")
    head.target(["LinearClassifier"])
    head.expect("in_features", width)
    head.expect("out_features", fields["vocab_size"])
    head.expect("use_batchnorm", False, default=False)

    config = FlexARConfig(
        depth=trunk.get("num_blocks", int),
        norm=_norm(trunk, "norm_layer") or Norm("layer", 1e-6, bias=True),
        bias=trunk.get("use_bias", bool, True),
        final_norm=trunk.get("post_trunk_norm", bool, False),
        head_norm=head.get("use_layernorm", bool, False),
        head_bias=head.get("use_bias", bool, True),
        **fields,
    )
    return config, kind


def token_grid(node: Node, *default: list[int]) -> tuple[int, ...]:
    grid = node.value("token_grid_size", *default)
    if not (isinstance(grid, list) and grid and all(type(side) is int and side > 0 for side in grid)):
        node.refuse("token_grid_size", f"is {grid!r}, expected a list of positive integers")
    return tuple(grid)


def _preprocessor(node: Node, *, text: bool) -> dict[str, Any]:
    node.target(["ARImageEmbedPreprocessor"])
    return {
        "vocab_size": node.get("codebook_size", int),
        "max_length": math.prod(token_grid(node)),
        "width": node.get("embed_dim", int),
        "positions": bool(node.expect("pos_embed_type", "absolute", "sincos1d", "sincos2d", None, default=None)),
        "num_classes": node.expect("num_classes", None, default=None) if text else node.get("num_classes", int),
    }


def _self_attention(node: Node, kind: str, width: int) -> dict[str, Any]:
    heads = node.get("num_heads", int, 8)
    if width % heads:
        node.refuse("num_heads", f"is {heads}, which does not divide the width {width}")
    node.expect("dim", width)
    node.expect("is_causal", True, default=False)
    node.expect("sdpa", True, default=True)
    node.expect("head_dim", width // heads, None, default=None)
    for field in ("rope", "rope_pos_embed"):
        node.expect(field, None, default=None)
    for field in ("num_kv_heads", "num_key_value_heads"):
        node.expect(field, heads, None, default=None)
    node.value("use_bias", None)  # The trunk's setting overrides it, here and in every other factory.
    scale = node.get("qk_scale", float, None)
    return {
        "heads": heads,
        "qkv_bias": node.get("qkv_bias", bool, False),
        "qk_norm": _norm(node, "qk_norm"),
        "qk_scale": scale if kind == "EfficientAttention" else None,  # The others accept it and never use it.
    }


def _cross_attention(node: Node, width: int, heads: int) -> dict[str, Any]:
    node.target(["GeneralizedAttentionWithMask"])
    node.expect("dim", width)
    node.expect("encoder_dim", width)
    node.expect("num_heads", heads, default=8)
    node.expect("is_causal", False, default=False)
    node.expect("relative_pos_embed", None, default=None)
    for without_effect in ("qk_scale", "use_bias"):
        node.value(without_effect, None)
    return {"cross_qkv_bias": node.get("qkv_bias", bool, False), "cross_qk_norm": _norm(node, "qk_norm")}


def _mlp(trunk: Node, width: int, *, text: bool) -> dict[str, Any]:
    ratio = trunk.get("mlp_ratio", float, 4)
    hidden = trunk.get("mlp_hidden_dim", int, None) or int(ratio * width)
    act_layer = trunk.optional("act_layer")
    named = _activation(act_layer) if act_layer else "gelu"
    activation = "gelu" if text else named  # TransformerDecoder never passes its act_layer on.
    node = trunk.optional("ffn_target")
    kind = "MLP"
    if node:
        kind = node.target(["SwiGLUFFN", "GeGELU", "GatedFFN", "MLP"])
        node.expect("norm_layer", None, default=None)
        node.value("use_bias", None)
        if kind != "MLP":
            multiple = node.get("multiple_of", int, 256)
            hidden = -(-(2 * hidden // 3) // multiple) * multiple
    return {
        "mlp_width": hidden,
        "gated": kind != "MLP",
        "activation": {"SwiGLUFFN": "silu", "GeGELU": "gelu"}.get(kind, activation),
    }


def _text(node: Node, trunk: Node, width: int) -> dict[str, Any]:
    node.target(["T5EmbedderWithMLP"])
    t5, mlp = node.child("t5_embedder"), node.child("mlp")
    t5.target(["T5Embedder"])
    t5.get("hf_hub_path", str, None)
    t5.get("encoder_seqlen_max", int, None)
    # Despite its name this key carries the text's mask. Without it, cross-attention would read the padding.
    trunk.expect("self_attn_mask_read_key", t5.get("text_embeddings_mask_write_key", str), default=None)
    mlp.target(["TextToEmbedMLP"])
    mlp.expect("embed_dim", width)
    return {
        "text_width": mlp.get("text_dim", int),
        "text_activation": _activation(mlp.child("act_layer")),
        "text_bias": mlp.get("use_bias", bool, False),
    }


def _activation(node: Node) -> Activation:
    if node.target(["GELU", "SiLU"]) == "SiLU":
        node.get("inplace", bool, False)
        return "silu"
    return "gelu_tanh" if node.expect("approximate", "none", "tanh", default="none") == "tanh" else "gelu"


def _norm(parent: Node, field: str) -> Norm | None:
    node = parent.optional(field)
    if node is None:
        return None
    kind = node.target(["RMSNorm", "LayerNorm", "LayerNormFP32", "LPLayerNorm"])
    if kind == "RMSNorm" and not node.get("_target_", str).startswith("torch."):
        return Norm("rms", node.get("eps", float, 1e-6))
    if kind == "RMSNorm":
        return Norm("rms", node.get("eps", float, None) or 2.0**-23, node.get("elementwise_affine", bool, True))
    eps = node.get("eps", float, 1e-5)
    if kind == "LPLayerNorm":
        return Norm("layer", eps, node.get("elementwise_gain", bool, True), node.get("elementwise_bias", bool, True))
    affine = node.get("elementwise_affine", bool, True)
    return Norm("layer", eps, affine, node.get("bias", bool, True) and affine)
