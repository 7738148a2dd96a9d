"""Reading and writing the released layout: load rightly, or refuse and name the fault."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from soto_env.errors import SotoError
from soto_env.models.flexar import FlexAR, FlexARConfig, Norm, load_flexar, read_release, save_flexar

GOLDEN = Path(__file__).parents[1] / "golden" / "flexar-tiny"
AR = "models.ar_image_model."
LAYERS = "l3m.model.layers."


def variant(folder, changes=(), tensors=None, source=GOLDEN):
    """Copy a golden folder with changed fields, whose paths start at the AR model or else at `model.meta_model`."""
    tree = yaml.safe_load((source / "config.yaml").read_text().replace("1e-5", "1.0e-5"))
    for path, value in dict(changes).items():
        node = tree["model"]["meta_model"]
        *parents, field = (path if path.startswith("models.") else AR + path).split(".")
        for parent in parents:
            node = node[parent]
        node[field] = value
    (folder / "config.yaml").write_text(yaml.safe_dump(tree))
    weights = load_file(source / "model.safetensors")
    if tensors:
        tensors(weights)
    save_file(weights, folder / "model.safetensors")
    return folder


def assert_same_weights(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), atol=0, rtol=0)


def test_settings_come_from_the_file(tmp_path):
    tokenizer = {"model_id": "some/grid", "token_grid_size": [4, 4], "anything": "${oc.env:UNSET}"}
    changes = {"models.image_tokenizer": tokenizer, "models.text_encoder.t5_embedder.hf_hub_path": "some/t5"}
    release = read_release(variant(tmp_path, changes))
    assert (release.tokenizer, release.token_grid, release.guidance) == ("some/grid", (4, 4), 3.0)
    assert (release.text_model, release.text_length) == ("some/t5", 16)
    assert release.config == FlexARConfig(
        vocab_size=97, max_length=16, width=48, depth=2, heads=3, mlp_width=128, text_width=24, norm=Norm(eps=1e-5)
    )


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"trunk.norm_layer": None}, {"norm": Norm("layer", 1e-6, bias=True)}),
        ({"trunk.norm_layer": {"_target_": "torch.nn.RMSNorm"}}, {"norm": Norm("rms", 2**-23)}),
        ({"trunk.norm_layer": {"_target_": LAYERS + "normalization.RMSNorm"}}, {"norm": Norm("rms", 1e-6)}),
        ({"trunk.norm_layer": {"_target_": "torch.nn.LayerNorm", "bias": False}}, {"norm": Norm("layer", 1e-5)}),
        ({"trunk.ffn_target": {"_target_": LAYERS + "ffn.GeGELU"}}, {"activation": "gelu", "mlp_width": 256}),
        (
            {"trunk.ffn_target": None, "trunk.act_layer": {"_target_": "torch.nn.SiLU"}},
            {"activation": "gelu", "gated": False, "mlp_width": 192},
        ),
        ({"trunk.cross_attn_target.qk_scale": 0.5, "trunk.drop_path_rate": 0.1, "head.init_std": 1}, {}),
    ],
)
def test_defaults_and_quirks_of_the_authors_classes(tmp_path, changes, expected):
    assert read_release(variant(tmp_path, changes)).config == replace(read_release(GOLDEN).config, **expected)


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("trunk._target_", "os.system"),
        ("trunk.embed_dim", 64),
        ("trunk.num_blocks", "two"),
        ("trunk.num_blocks", 0),
        ("trunk.num_blocks", "${constants.absent}"),
        ("trunk.use_bias", "false"),
        ("trunk.layer_scale", 0.1),
        ("trunk.block", {"_target_": "l3m.ParallelBlock"}),
        ("trunk.self_attn_mask_read_key", None),
        ("trunk.norm_layer._target_", "torch.nn.GroupNorm"),
        ("trunk.norm_layer.offset", 1),
        ("trunk.ffn_target._target_", LAYERS + "moe.MoE"),
        ("trunk.ffn_target.norm_layer", {"_target_": "torch.nn.LayerNorm"}),
        ("trunk.self_attn_target._target_", LAYERS + "attention.GenericAttention"),
        ("trunk.self_attn_target.is_causal", False),
        ("trunk.self_attn_target.num_heads", 5),
        ("trunk.self_attn_target.num_key_value_heads", 1),
        ("trunk.self_attn_target.head_dim", 8),
        ("trunk.self_attn_target.rope_pos_embed", {"_target_": "l3m.Rope"}),
        ("trunk.cross_attn_target._target_", LAYERS + "attention.GeneralizedAttention"),
        ("trunk.cross_attn_target.is_causal", True),
        ("trunk.cross_attn_target.num_heads", 6),
        ("preprocessor.pos_embed_type", "rope"),
        ("preprocessor.token_grid_size", 16),
        ("preprocessor.num_classes", 10),
        ("postprocessor._target_", "torch.nn.ReLU"),
        ("head.use_batchnorm", True),
        ("head.out_features", 98),
        ("models.text_encoder.mlp.act_layer", None),
        ("models.text_encoder.t5_embedder.layer", -2),
        ("models.reranker", {}),
    ],
)
def test_unsupported_fields_are_named(tmp_path, path, value):
    with pytest.raises(SotoError, match=rf"config\.yaml: \S*{re.escape(path)}"):
        read_release(variant(tmp_path, {path: value}))


@pytest.mark.parametrize("value", ["${oc.env:T5_NAME}", "${.other_key}"])
def test_resolvers_never_run(tmp_path, monkeypatch, value):
    monkeypatch.setenv("T5_NAME", "some/t5")
    t5 = "models.text_encoder.t5_embedder."
    with pytest.raises(SotoError, match=r"hf_hub_path .*resolver"):
        read_release(variant(tmp_path, {t5 + "hf_hub_path": value, t5 + "other_key": "${oc.env:T5_NAME}"}))


FC3 = AR + "trunk.blocks.1.mlp.fc3.weight"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t: t.pop(FC3), f"{FC3} is missing"),
        (lambda t: t.update(extra=torch.ones(1)), "extra is left over"),
        (lambda t: t.update({FC3: torch.ones(4, 48)}), f"{FC3} has shape [4, 48], expected [128, 48]"),
        (lambda t: t.update({FC3: t[FC3].to(torch.int8)}), f"{FC3} has type torch.int8"),
    ],
)
def test_faulty_tensors_are_named(tmp_path, damage, message):
    with pytest.raises(SotoError, match=rf"model\.safetensors.*{re.escape(message)}"):
        load_flexar(variant(tmp_path, tensors=damage))


@pytest.mark.parametrize("name", ["config.yaml", "model.safetensors"])
@pytest.mark.parametrize("damage", [None, b"", b"\xff\xfe", b"- a list", b"a: [", b"7", "truncate"])
def test_broken_files_are_named(tmp_path, name, damage):
    path = variant(tmp_path) / name
    if damage is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[: path.stat().st_size // 2] if damage == "truncate" else damage)
    with pytest.raises(SotoError, match=name):
        load_flexar(tmp_path)


def test_frozen_models_in_the_file_are_skipped(tmp_path):
    extra = {"models.image_tokenizer.w": torch.ones(1), "models.text_encoder.t5_embedder.model.w": torch.ones(1)}
    assert_same_weights(load_flexar(variant(tmp_path, tensors=lambda t: t.update(extra))), load_flexar(GOLDEN))


@pytest.mark.parametrize(("kind", "output"), [("HFAttention", "o_proj"), ("GenericAttention", "proj")])
def test_separate_projections_are_fused(tmp_path, kind, output):
    def split(tensors):
        for key in list(tensors):
            if ".qkv." in key:
                for name, part in zip("qkv", tensors.pop(key).chunk(3), strict=True):
                    tensors[key.replace("qkv", f"{name}_proj")] = part.clone()
            elif ".attn.proj." in key:
                tensors[key.replace("proj", output)] = tensors.pop(key)

    changes = {"trunk.attn_target._target_": f"{LAYERS}attention.{kind}"}
    model = load_flexar(variant(tmp_path, changes, split, GOLDEN / "c2i"))
    assert_same_weights(model, load_flexar(GOLDEN / "c2i"))
    assert model.config.qk_scale is None


@pytest.mark.parametrize("source", [GOLDEN, GOLDEN / "c2i"])
def test_saving_restores_the_released_tensors(tmp_path, source):
    save_flexar(load_flexar(source), tmp_path)
    saved, released = (load_file(folder / "model.safetensors") for folder in (tmp_path, source))
    torch.testing.assert_close(saved, released, atol=0, rtol=0)


norms = st.builds(Norm, st.just("rms"), st.just(1e-5), st.booleans()) | st.builds(
    Norm, st.just("layer"), st.just(1e-6), st.booleans(), st.booleans()
)
shared = {
    **{name: st.just(8) for name in ("vocab_size", "max_length", "width")},
    **{name: st.booleans() for name in ("gated", "bias", "qkv_bias", "positions", "final_norm", "head_norm")},
    **{"depth": st.just(1), "heads": st.just(2), "mlp_width": st.integers(1, 9), "head_bias": st.booleans()},
    **{"norm": norms, "qk_norm": st.none() | norms, "qk_scale": st.sampled_from([None, 0.3])},
}
activations = st.sampled_from(["silu", "gelu", "gelu_tanh"])
configs = st.builds(FlexARConfig, num_classes=st.just(3), activation=activations, **shared) | st.builds(
    FlexARConfig,
    text_width=st.just(4),
    activation=st.just("gelu"),
    text_activation=activations,
    text_bias=st.booleans(),
    cross_qkv_bias=st.booleans(),
    cross_qk_norm=st.none() | norms,
    **shared,
)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(configs)
def test_any_network_survives_a_round_trip_in_half_precision(tmp_path_factory, config):
    folder, model = tmp_path_factory.mktemp("flexar"), FlexAR(config)
    save_flexar(model, folder, dtype=torch.float16)
    loaded = load_flexar(folder)
    assert loaded.config == config
    assert_same_weights(loaded, model.half().float())


def test_saving_refuses_what_would_load_wrongly(tmp_path):
    model = load_flexar(GOLDEN)
    with pytest.raises(SotoError, match="activation='silu'"):
        save_flexar(FlexAR(replace(model.config, gated=False)), tmp_path)
    model.start.fill_(1e6)
    with pytest.raises(SotoError, match="sos_token_embed is not finite"):
        save_flexar(model, tmp_path, dtype=torch.float16)
    assert not list(tmp_path.iterdir())


def test_loading_and_decoding_import_nothing_heavy():
    script = (
        "import sys, torch; from soto_env.models.flexar import FlexARPrior; prior = FlexARPrior.load(sys.argv[1]);"
        "prior.logits(prior.extend(prior.start(['1', '1'], 2), torch.arange(2)));"
        "print(*{'transformers', 'torch._dynamo', 'huggingface_hub', 'sympy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, GOLDEN / "c2i"], text=True).strip() == ""
