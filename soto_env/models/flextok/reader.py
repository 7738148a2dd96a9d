"""From a released `config.json` to a `FlexTokConfig`. Whatever is not understood is refused, by name."""

from dataclasses import dataclass
from typing import Any, Literal

from soto_env.models.flextok.config import FlexTokConfig, TrunkConfig
from soto_env.models.hydra import Node

# Modules are found by their class, so their names are free.
_ROLES = {
    "LinearLayer": "codes",
    "MaskedNestedDropout": "mask",
    "LearnedNullCond": "null",
    "ZeroNullCond": "null",
    "PatchEmbedder": "patches",
    "PositionalEmbeddingAdder": "positions",
    "Registers1D": "registers",
    "PerSampleReducer": "sum",
    "BlockWiseSequencePacker": "packer",
    "TimestepEmbedder": "time",
    "FlexTransformer": "transformer",
    "LinearHead": "head",
    "ToPatchesLinearHead": "head",
    "MLPHead": "repa",
    "PerSampleOp": "layout",
    "SequenceUnpacker": "unpacker",
}
_WEIGHTLESS = ("layout", "unpacker")
# Fields that only training, packing or compilation reads.
_IGNORED = (
    *("size_sampling_mode", "n_min", "pad_to_multiple", "max_seq_len", "use_act_checkpoint", "intermediate_layers"),
    *("compile_block_mask", "return_materialized_mask", "dtype_override", "zero_init_query_proj", "flatten_patches"),
    *("inner_seq_write_keys", "packed_call", "corrupt_tokens_p", "min_corrupt_tokens_p", "apply_corrupt_tokens_p"),
)


@dataclass(frozen=True)
class Description:
    """A tokenizer's settings, and where its weights are in the file.

    Attributes:
        encoder, decoder: For each role, the prefix of its tensors' names.
    """

    config: FlexTokConfig
    encoder: dict[str, str]
    decoder: dict[str, str]


class _Stack:
    """The modules of the encoder or the decoder, by role."""

    def __init__(self, root: Node, side: str) -> None:
        self.node = root.child(side).child("module_dict")
        self.modules: dict[str, Node] = {}
        self.prefixes: dict[str, str] = {}
        for name in self.node.fields():
            module = self.node.child(name)
            role = _ROLES[module.target(_ROLES)]
            module.ignore(*(module.fields() if role == "repa" else _IGNORED))
            if role == "layout":
                module.child("per_sample_op").target(("channels_first_to_last", "channels_last_to_first"))
            if role == "positions" and self._on_tokens(module):
                role = "token_positions"
            if role in self.modules:
                self.node.refuse(name, f"is a second module for {role}, which is not supported")
            if role not in _WEIGHTLESS:
                self.modules[role], self.prefixes[role] = module, f"{side}.module_dict.{name}"

    def __getitem__(self, role: str) -> Node:
        if role not in self.modules:
            self.node.refuse("*", f"has no module for {role}")
        return self.modules[role]

    def _on_tokens(self, positions: Node) -> bool:
        patches = self.modules.get("patches")
        return patches is None or positions.value("read_key") != patches.value("patches_list_write_key")

    def after(self, role: str, other: str) -> bool:
        order = list(self.modules)
        return role in order and other in order and order.index(role) > order.index(other)

    def allow(self, *roles: str) -> None:
        for role, module in self.modules.items():
            if role not in (*roles, "patches", "positions", "packer", "transformer", "head", "repa"):
                module.refuse("_target_", "is not supported in this kind of tokenizer")
            if role not in ("transformer", "head", "repa", "time") and self.after(role, "transformer"):
                module.refuse("_target_", "must come before the transformer")

    def trunk(self) -> TrunkConfig:
        node = self["transformer"]
        trunk = TrunkConfig(
            node.get("dim", int, 768),
            node.get("depth", int, 12),
            node.get("head_dim", int, 64),
            node.get("mlp_ratio", float, 4.0),
        )
        if trunk.dim % trunk.head_dim:
            node.refuse("head_dim", f"is {trunk.head_dim}, which does not divide the width {trunk.dim}")
        _fixed(node, qk_norm=True, gated_mlp=True, qkv_bias=False, proj_bias=False, mlp_bias=False)
        _fixed(node, rope_forward_read_key=None, score_mod_read_key=None)
        _fixed(self["head"], use_mup_readout=False, proj_bias=True, adaLN_bias=True)
        for role, module in self.modules.items():
            if role != "repa":
                _fixed(module, dim=trunk.dim)
        return trunk

    def packing(self, ordered: bool, *masks: str) -> str:
        """Check that patches come first in the sequence, and return the attention mask's name."""
        packer, patches = self["packer"], self["sum"] if "sum" in self.modules else self["positions"]
        keys, first = packer.value("input_list_read_keys"), patches.value("write_key")
        if not isinstance(keys, list) or len(keys) != 1 + ordered or keys[0] != first:
            packer.refuse("input_list_read_keys", f"is {keys!r}, expected {first!r}{', then tokens' * ordered}")
        return packer.expect("mask_mode", *masks, default="full")


def describe(root: Node) -> Description:
    """Read the tokenizer's settings, all but those of its VAE."""
    encoder, decoder = _Stack(root, "encoder"), _Stack(root, "decoder")
    ordered = "registers" in encoder.modules
    encoder.allow("registers")
    decoder.allow("codes", "token_positions", "null", "time", "mask" if ordered else "sum")

    regularizer = root.child("regularizer")
    regularizer.target(["FSQ"])
    regularizer.ignore(*_IGNORED)
    levels = _sizes(regularizer, "levels")
    if min(levels) < 2:
        regularizer.refuse("levels", f"is {list(levels)}, expected 2 or more in each place")
    _fixed(encoder["head"], dim_out=len(levels), adaLN_emb_read_key=None)
    _fixed(decoder["codes"], dim_in=len(levels), proj_bias=True)

    channels, patch = encoder["patches"].get("channels_in", int), _sizes(encoder["patches"], "patch_sizes", 2)
    grid = _sizes(encoder["positions"], "max_sizes", 2)
    _fixed(decoder["patches"], channels_in=channels, patch_sizes=list(patch))
    _fixed(decoder["head"], channels_out=channels, patch_sizes=list(patch))
    for stack in (encoder, decoder):
        _positions(stack["positions"], grid, "sincos")

    registers = None
    if ordered:
        registers = encoder["registers"].get("n_max", int)
        encoder["registers"].expect("n_eval", None, registers, default=None)
        _fixed(encoder["registers"], ordering_mode="nested", extra_registers_dim=None)
        decoder["mask"].target(["MaskedNestedDropout"])
        if decoder.after("mask", "null"):
            decoder["mask"].refuse("_target_", "must come before the null condition")
    else:
        decoder["sum"].child("per_sample_op").target(["sum_tensors"])
        decoder["sum"].ignore("read_keys")
    if "token_positions" in decoder.modules:
        sizes, kind = ((registers,), "learnable_sum") if registers else (grid, "sincos")
        _positions(decoder["token_positions"], sizes, kind)

    _fixed(encoder["transformer"], adaLN_emb_read_key=None, adaLN_expansion=1)
    _fixed(encoder["packer"], per_subseq_embs=False)
    sets = decoder["transformer"].expect("adaLN_expansion", *range(1, 2 + ordered), default=1)
    decoder["packer"].expect("per_subseq_embs", *([True] if sets == 2 else [False, not ordered]), default=False)
    decoder.packing(ordered, "full")
    _fixed(decoder["time"], temb_as_tokens=False)
    config = FlexTokConfig(
        levels=levels,
        channels=channels,
        patch=(patch[0], patch[1]),
        grid=(grid[0], grid[1]),
        encoder=encoder.trunk(),
        decoder=decoder.trunk(),
        registers=registers,
        causal=encoder.packing(ordered, "full", *["causal_last"] * ordered) == "causal_last",
        adaln_sets=sets,
        time_features=decoder["time"].get("frequency_embedding_size", int, 256),
        max_timestep=decoder["time"].get("max_timestep", float, 1000.0),
        null=_null(decoder["null"]),
        token_positions=_token_positions(decoder),
    )
    for node in (encoder.node, decoder.node, regularizer):
        node.refuse_unread()
    return Description(config, encoder.prefixes, decoder.prefixes)


def _fixed(node: Node, **values: Any) -> None:
    """Refuse any other value of these fields, which may be absent."""
    for field, value in values.items():
        node.expect(field, value, default=value)


def _sizes(node: Node, field: str, count: int | None = None) -> tuple[int, ...]:
    sizes = node.value(field)
    positive = isinstance(sizes, list) and all(type(size) is int and size > 0 for size in sizes)
    if not positive or not sizes or len(sizes) != (count or len(sizes)):
        node.refuse(field, f"is {sizes!r}, expected a list of {count or 'some'} positive integers")
    return tuple(sizes)


def _positions(node: Node, sizes: tuple[int, ...], kind: str) -> None:
    node.expect("max_sizes", list(sizes))
    node.expect("posemb_type", kind, default="sincos")
    _fixed(node, posemb_scaling="absolute")


def _null(node: Node) -> Literal["learned", "single", "zero"]:
    if node.target(_ROLES) == "ZeroNullCond":
        return "zero"
    return "single" if node.get("replace_with_single_token", bool, False) else "learned"


def _token_positions(decoder: _Stack) -> Literal["first", "after_mask", "after_null", "never"]:
    if "token_positions" not in decoder.modules:
        return "never"
    if decoder.after("token_positions", "null"):
        return "after_null"
    return "after_mask" if decoder.after("token_positions", "mask") else "first"
