"""From a `FlexTokConfig` to the tree that the reader turns back into it."""

from dataclasses import asdict
from typing import Any

from soto_env.models.flextok.config import FlexTokConfig


def config_tree(c: FlexTokConfig) -> dict[str, Any]:
    """Return the contents of `config.json`, without a VAE and with only the wiring that the reader checks."""
    patches = {
        "patches": _node(
            "PatchEmbedder", channels_in=c.channels, patch_sizes=c.patch, patches_list_write_key="patches"
        ),
        "positions": _node("PositionalEmbeddingAdder", max_sizes=c.grid, read_key="patches", write_key="patches"),
    }
    sequence = ["patches", "tokens"] if c.registers else ["patches"]
    encoder = {
        **patches,
        **({"registers": _node("Registers1D", n_max=c.registers)} if c.registers else {}),
        "packer": _node(
            "BlockWiseSequencePacker", input_list_read_keys=sequence, mask_mode="causal_last" if c.causal else "full"
        ),
        "transformer": _node("FlexTransformer", **asdict(c.encoder)),
        "head": _node("LinearHead"),
    }

    null = _node("LearnedNullCond", replace_with_single_token=c.null == "single")
    tokens = [("codes", _node("LinearLayer")), ("null", _node("ZeroNullCond") if c.null == "zero" else null)]
    if c.registers:
        tokens.insert(1, ("mask", _node("MaskedNestedDropout")))
    if c.token_positions != "never":
        sizes, kind = ([c.registers], "learnable_sum") if c.registers else (list(c.grid), "sincos")
        positions = _node("PositionalEmbeddingAdder", max_sizes=sizes, posemb_type=kind, read_key="tokens")
        tokens.insert(
            {"first": 1, "after_mask": -1, "after_null": 3}[c.token_positions], ("token_positions", positions)
        )
    add = _node("PerSampleReducer", write_key="patches", per_sample_op=_node("sum_tensors"))
    decoder = {
        **dict(tokens),
        **patches,
        **({} if c.registers else {"sum": add}),
        "packer": _node("BlockWiseSequencePacker", input_list_read_keys=sequence, per_subseq_embs=c.adaln_sets == 2),
        "time": _node("TimestepEmbedder", frequency_embedding_size=c.time_features, max_timestep=c.max_timestep),
        "transformer": _node("FlexTransformer", **asdict(c.decoder), adaLN_expansion=c.adaln_sets),
        "head": _node("ToPatchesLinearHead"),
    }
    return {
        "encoder": {"module_dict": encoder},
        "regularizer": _node("FSQ", levels=c.levels),
        "decoder": {"module_dict": decoder},
    }


def _node(target: str, **fields: Any) -> dict[str, Any]:
    return {"_target_": target, **fields}
