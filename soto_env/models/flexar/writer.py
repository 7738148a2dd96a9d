"""From a `FlexARConfig` to the Hydra tree that the reader turns back into it."""

from typing import Any

from soto_env.errors import SotoError
from soto_env.models.flexar.config import Activation, FlexARConfig, Norm

_LAYERS = "l3m.model.layers."
_MASK_KEY = "text_embeddings_mask"


def describe_network(c: FlexARConfig, text_model: str | None, text_length: int | None) -> dict[str, Any]:
    """Return the contents of `model.meta_model.models`."""
    attention = _factory(
        _LAYERS + "attention.EfficientAttention",
        dim=c.width,
        num_heads=c.heads,
        is_causal=True,
        qkv_bias=c.qkv_bias,
        qk_norm=_norm(c.qk_norm),
        qk_scale=c.qk_scale,
    )
    trunk = {
        "embed_dim": c.width,
        "num_blocks": c.depth,
        "use_bias": c.bias,
        "post_trunk_norm": c.final_norm,
        "norm_layer": _norm(c.norm),
        **_mlp(c),
    }
    models = {}
    if c.text_width is None:
        trunk = _node("l3m.model.trunks.transformer.Transformer", **trunk, attn_target=attention)
    else:
        models["text_encoder"] = _text_encoder(c, text_model, text_length)
        trunk = _node(
            "l3m.model.trunks.transformer_decoder.TransformerDecoder",
            **trunk,
            self_attn_mask_read_key=_MASK_KEY,
            self_attn_target=attention,
            cross_attn_target=_factory(
                "flextok_ar.model.attention.GeneralizedAttentionWithMask",
                dim=c.width,
                encoder_dim=c.width,
                num_heads=c.heads,
                qkv_bias=c.cross_qkv_bias,
                qk_norm=_norm(c.cross_qk_norm),
            ),
        )
    models["ar_image_model"] = _node(
        "l3m.model.meta_models.MetaModel",
        preprocessor=_node(
            "flextok_ar.model.preprocessors.ARImageEmbedPreprocessor",
            token_grid_size=[c.max_length, 1],
            codebook_size=c.vocab_size,
            embed_dim=c.width,
            pos_embed_type="absolute" if c.positions else None,
            num_classes=c.num_classes,
        ),
        trunk=trunk,
        head=_node(
            "l3m.model.heads.classifier.LinearClassifier",
            in_features=c.width,
            out_features=c.vocab_size,
            use_layernorm=c.head_norm,
            use_bias=c.head_bias,
        ),
    )
    return models


def _node(target: str, **fields: Any) -> dict[str, Any]:
    return {"_target_": target, **fields}


def _factory(target: str, **fields: Any) -> dict[str, Any]:
    return _node(target, _partial_=True, **fields)


def _text_encoder(c: FlexARConfig, text_model: str | None, text_length: int | None) -> dict[str, Any]:
    module = "flextok_ar.model.text_encoder."
    return _node(
        module + "T5EmbedderWithMLP",
        t5_embedder=_node(
            module + "T5Embedder",
            hf_hub_path=text_model,
            encoder_seqlen_max=text_length,
            text_embeddings_mask_write_key=_MASK_KEY,
        ),
        mlp=_node(
            module + "TextToEmbedMLP",
            text_dim=c.text_width,
            embed_dim=c.width,
            act_layer=_activation(c.text_activation),
            use_bias=c.text_bias,
        ),
    )


def _mlp(c: FlexARConfig) -> dict[str, Any]:
    swiglu = c.gated and c.activation == "silu"
    if c.text_width is not None and not swiglu and c.activation != "gelu":
        raise SotoError(f"The released layout has no text model with gated={c.gated} and activation={c.activation!r}")
    if c.gated:
        ffn = _factory(_LAYERS + ("ffn.SwiGLUFFN" if swiglu else "ffn.GatedFFN"), multiple_of=1)
        hidden = (3 * c.mlp_width + 1) // 2  # A gated MLP keeps two thirds of it.
    else:
        ffn, hidden = _factory(_LAYERS + "ffn.MLP"), c.mlp_width
    return {"ffn_target": ffn, "mlp_hidden_dim": hidden, "act_layer": _activation(c.activation)}


def _activation(name: Activation) -> dict[str, Any]:
    if name == "silu":
        return _factory("torch.nn.SiLU")
    return _factory("torch.nn.GELU", approximate="tanh" if name == "gelu_tanh" else "none")


def _norm(norm: Norm | None) -> dict[str, Any] | None:
    if norm is None:
        return None
    if norm.kind == "rms":
        return _factory("torch.nn.RMSNorm", eps=norm.eps, elementwise_affine=norm.gain)
    target = _LAYERS + "normalization.LPLayerNorm"
    return _factory(target, eps=norm.eps, elementwise_gain=norm.gain, elementwise_bias=norm.bias)
