import json
import shutil
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch.utils.flop_counter import FlopCounterMode

from soto_env.errors import SotoError
from soto_env.models.checkpoint import empty_weights
from soto_env.models.flextok import FlexTok, fsq, guidance, load_flextok, read_flextok, save_flextok
from soto_env.models.flextok.decoder import Condition, Decoder, Timing, pass_flops
from soto_env.models.flextok.encoder import Encoder
from soto_env.models.flextok.layers import patchify, unpatchify
from soto_env.models.flextok.writer import config_tree
from soto_env.protocols import Quality

GOLDEN = Path(__file__).parents[1] / "golden"
both = pytest.mark.parametrize("name", ["flextok-tiny", "gridtok-tiny"])
QUALITIES = {"plain": Quality(4, 1.0, True), "cfg": Quality(4, 3.0, False), "apg": Quality(4, 7.5, True)}


@cache
def golden(name):
    return load_flextok(GOLDEN / name), load_file(GOLDEN / name / "expected.safetensors")


def close(actual, expected, atol=1e-4):
    torch.testing.assert_close(actual, expected, atol=atol, rtol=0)


def decode_arguments(expected, device="cpu"):
    return [x.to(device) for x in (expected["ids"], expected["decode_lengths"], expected["noise"], torch.arange(3))]


def edited(folder, edit, name="flextok-tiny"):
    """Copy a golden tokenizer, with `edit` applied to its config and to its encoder's and decoder's modules."""
    config = json.loads((GOLDEN / name / "config.json").read_text())
    edit(config, config["encoder"]["module_dict"] | config["decoder"]["module_dict"])
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(GOLDEN / name / "model.safetensors", folder)
    return folder


@both
def test_encoding_matches_the_golden_numbers(name):
    model, expected = golden(name)
    close(model.codec.encode(expected["image"]), expected["latents"])
    close(model.encoder(expected["latents"]), expected["pre_quant"])
    assert torch.equal(model.encode((expected["image"] + 1) / 2), expected["ids"].long())
    close(model.token_features(expected["ids"]), expected["codes"], 0)


@both
def test_velocities_match_the_golden_numbers(name):
    model, expected = golden(name)
    close(model.timing.embed(expected["t"]), expected["time_emb"])
    x, modulation = patchify(expected["noise"], model.config), model.timing(expected["t"])
    for key, length in {"k1": 1, "k3": 3, "full": model.max_length}.items():
        velocity = model.velocity_field(expected["ids"], torch.full((3,), length))(x, modulation)
        close(unpatchify(velocity, model.config), expected[f"velocity_{key}"])
    close(unpatchify(model.decoder(x, model.decoder.null(), modulation), model.config), expected["velocity_null"])


@both
@pytest.mark.parametrize("mode", QUALITIES)
def test_mixed_lengths_decode_to_the_golden_pictures(name, mode):
    model, expected = golden(name)
    arguments = (*decode_arguments(expected), QUALITIES[mode])
    close(model.sample(*arguments), expected[f"decode_{mode}_latents"])
    close(model.decode(*arguments), ((expected[f"decode_{mode}_pixels"] + 1) / 2).clamp(0, 1), 5e-5)


def test_fsq_and_apg_match_the_golden_numbers():
    model, expected = golden("flextok-tiny")
    codes = fsq.quantize(expected["fsq_z"], model.config.levels)
    close(codes, expected["fsq_codes"], 0)
    assert fsq.to_ids(codes, model.config.levels).tolist() == expected["fsq_ids"].tolist()
    running = torch.zeros_like(expected["apg_cond"][0])
    for conditional, null, wanted in zip(expected["apg_cond"], expected["apg_null"], expected["apg_out"], strict=True):
        guided, running = guidance.apg(conditional, null, 7.5, running)
        close(guided, wanted)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.integers(2, 9), min_size=1, max_size=4))
def test_ids_and_codes_are_inverse(levels):
    ids = torch.arange(torch.tensor(levels).prod().item())
    assert torch.equal(fsq.to_ids(fsq.to_codes(ids, levels), levels), ids)


@both
@settings(max_examples=8, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 1)), min_size=3, max_size=3))
def test_a_row_ignores_its_neighbours_shared_noise_and_unused_tokens(name, rows):
    model, expected = golden(name)
    lengths, noise_index = torch.tensor(rows).T
    tokens = expected["ids"].masked_fill(torch.arange(model.max_length) >= lengths[:, None], -7)
    together = model.sample(tokens, lengths, expected["noise"][:2], noise_index, Quality(2))
    for row, (length, noise) in enumerate(rows):
        alone = expected["ids"][row, None], torch.tensor([length]), expected["noise"][noise, None], torch.tensor([0])
        close(together[row], model.sample(*alone, Quality(2))[0])


@pytest.mark.parametrize("length", [0, 5, 15])
def test_one_merged_row_equals_all_the_masked_rows(length):
    model, expected = golden("flextok-tiny")
    merged = model.decoder.condition(expected["codes"][:, :length])
    assert merged.rows.shape[1] == length + 1
    spelt_out = Condition(merged.rows[:, torch.arange(16).clamp(max=length)])
    x, modulation = patchify(expected["noise"], model.config), model.timing(expected["t"])
    close(model.decoder(x, merged, modulation), model.decoder(x, spelt_out, modulation), 1e-5)


def test_positions_listed_after_the_null_condition_reach_masked_and_null_rows(tmp_path):
    def move(config, modules):
        stack = list(config["decoder"]["module_dict"].items())
        stack.insert(3, stack.pop(1))
        config["decoder"]["module_dict"] = dict(stack)

    decoder = load_flextok(edited(tmp_path, move)).decoder
    close(decoder.condition(torch.zeros(1, 2, 6)).rows[0, 2:], decoder.mask_token + decoder.token_positions[2:])
    close(decoder.null().rows[0], decoder.null_token + decoder.token_positions)


@both
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-3), (torch.bfloat16, 0.03)])
def test_devices_and_precisions_agree(name, device, dtype, error):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    expected = golden(name)[1]
    model = load_flextok(GOLDEN / name, device=device, dtype=dtype)
    latents = model.sample(*decode_arguments(expected, device), QUALITIES["cfg"]).cpu()
    assert (latents - expected["decode_cfg_latents"]).norm() < error * expected["decode_cfg_latents"].norm()
    assert (model.encoder(expected["latents"].to(device)).cpu() - expected["pre_quant"]).abs().mean() < error


@both
def test_no_tensor_strays_from_the_device(name):
    model = load_flextok(GOLDEN / name, device="meta", dtype=torch.bfloat16)
    tokens, _, noise, noise_index = decode_arguments(golden(name)[1], "meta")
    images = model.decode(tokens, torch.tensor([1, 3, 9]), noise[:1], noise_index, Quality(2))
    assert (images.device.type, images.shape) == ("meta", (3, 3, 48, 48))
    assert model.encode(images).shape == tokens.shape


@both
@pytest.mark.parametrize("length", [1, 9])
def test_stated_flops_are_those_counted(name, length):
    config = golden(name)[0].config
    with empty_weights():
        decoder = Decoder(config)
        condition = decoder.condition(torch.empty(1, length if config.registers else config.length, 6))
        x, modulation = torch.empty(1, config.patches, config.patch_dim), Timing(config)(torch.empty(1))
    with FlopCounterMode(display=False) as counter:
        decoder(x, condition, modulation)
    assert pass_flops(config, length) == counter.get_total_flops()


def test_the_largest_release_has_the_published_size_and_cost(tmp_path):
    def enlarge(config, modules):
        for name, module in modules.items():
            sizes = {"dim": 1152, "depth": 18} if name.startswith("enc") else {"dim": 1792, "depth": 28}
            sizes |= {"head_dim": 64, "n_max": 256, "frequency_embedding_size": 256}
            sizes["max_sizes"] = [256] if "registers" in name else [16, 16]
            module.update({key: size for key, size in sizes.items() if key in module})

    config = read_flextok(edited(tmp_path, enlarge))
    with empty_weights():
        encoder, *decoder = (sum(map(torch.numel, part(config).parameters())) for part in (Encoder, Decoder, Timing))
    padding = 28 * 3 * 1792 * (4800 - 4778)
    assert (encoder, sum(decoder) - padding) == (287_326_086, 2_169_735_744)
    assert 20 * (pass_flops(config, 1) + pass_flops(config, None)) == pytest.approx(22.8e12, rel=0.01)


@both
def test_saving_and_loading_changes_nothing(name, tmp_path):
    model, expected = golden(name)
    save_flextok(model, tmp_path)
    again = load_flextok(tmp_path, codec=model.codec)
    assert isinstance(again, FlexTok) and again.config == model.config
    arguments = (*decode_arguments(expected), Quality(2))
    assert torch.equal(again.decode(*arguments), model.decode(*arguments))
    assert torch.equal(again.encoder(expected["latents"]), model.encoder(expected["latents"]))


@pytest.mark.parametrize("null", ["learned", "single", "zero"])
@pytest.mark.parametrize("positions", ["first", "after_mask", "after_null", "never"])
def test_every_variant_is_read_as_it_was_written(null, positions, tmp_path):
    config = replace(golden("flextok-tiny")[0].config, null=null, token_positions=positions)
    (tmp_path / "config.json").write_text(json.dumps({"config": config_tree(config)}))
    assert read_flextok(tmp_path) == config


@pytest.mark.parametrize(
    ("module", "field", "value"),
    [
        ("dec_transformer", "qk_norm", False),
        ("dec_transformer", "mlp_bias", True),
        ("dec_transformer", "act_layer", {"_target_": "torch.nn.GELU"}),
        ("dec_transformer", "rope_forward_read_key", "rope"),
        ("dec_transformer", "head_dim", 20),
        ("dec_to_patches", "use_mup_readout", True),
        ("dec_time_embedder", "temb_as_tokens", True),
        ("dec_seq_packer", "mask_mode", "causal"),
        ("dec_seq_packer", "per_subseq_embs", False),
        ("dec_seq_packer", "input_list_read_keys", ["dec_registers_proj", "dec_patches"]),
        ("dec_from_latents", "_target_", "os.system"),
        ("enc_posemb_module", "posemb_scaling", "interpolate"),
        ("enc_register_module", "n_eval", 4),
        ("enc_register_module", "ordering_mode", "unordered"),
        ("enc_patch_emb", "patch_sizes", "2"),
    ],
)
def test_an_unsupported_setting_is_refused_by_name(module, field, value, tmp_path):
    with pytest.raises(SotoError, match=rf"{module}\.{field}"):
        read_flextok(edited(tmp_path, lambda config, modules: modules[module].update({field: value})))


def test_a_missing_or_surplus_tensor_is_refused_by_name(tmp_path):
    path = edited(tmp_path, lambda config, modules: None) / "model.safetensors"
    tensors = load_file(GOLDEN / "flextok-tiny" / "model.safetensors")
    name = "decoder.module_dict.dec_time_embedder.mlp.0.bias"
    save_file({key: tensor for key, tensor in tensors.items() if key != name}, path)
    with pytest.raises(SotoError, match=f"{name} is missing"):
        load_flextok(tmp_path)
    save_file(tensors | {"decoder.module_dict.extra": torch.zeros(1)}, path)
    with pytest.raises(SotoError, match="extra is left over"):
        load_flextok(tmp_path)
