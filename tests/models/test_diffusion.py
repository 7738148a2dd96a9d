import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from tiny_diffusion import edit_json, write_ddpm, write_stable_diffusion

from soto_env import SotoError
from soto_env.models.diffusion.codebook import Codebook
from soto_env.models.diffusion.pipeline import Pipeline
from soto_env.models.diffusion.schedule import spaced_timesteps
from soto_env.models.diffusion.tokenizer import DiffusionTokenizer
from soto_env.protocols import Quality

CPU, TOKENS = torch.device("cpu"), torch.tensor([[5, 80, 17, 3, 44], [9, 2, 61, 30, 8]])


def load(folder, steps=5, power=1.5):
    pipeline = Pipeline(str(folder))
    denoiser = pipeline.load_denoiser(CPU, torch.float32)
    return DiffusionTokenizer(denoiser, pipeline.load_schedule(steps, None, power, CPU), 2000, 2)


def decode(tokenizer, tokens, prompts=("", ""), guidance=1.0):
    quality = Quality(1, guidance, False)
    cache = tokenizer.start(prompts, torch.zeros(len(prompts), dtype=torch.long), quality)
    for column in tokens.T:
        cache = tokenizer.extend(cache, column)
    return tokenizer.render(cache, quality)


def feed_noise(monkeypatch, tokenizer, *modules):
    """Have diffusers draw the codebook's entries of TOKENS, in order, where it would draw random noise."""
    noises = iter([*(tokenizer.codebook[column] for column in TOKENS.T), torch.zeros(1)])
    for module in modules:
        monkeypatch.setattr(f"diffusers.{module}.randn_tensor", lambda *_, **__: next(noises))


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
def test_a_ddpm_gives_its_own_pipelines_image_under_the_same_noise(tmp_path, monkeypatch, prediction):
    from diffusers import DDPMPipeline

    tokenizer = load(write_ddpm(tmp_path, prediction_type=prediction))
    theirs = DDPMPipeline.from_pretrained(tmp_path)
    theirs.scheduler.set_timesteps(timesteps=tokenizer.schedule.timesteps.tolist())
    monkeypatch.setattr(theirs.scheduler, "set_timesteps", lambda *_: None)
    feed_noise(monkeypatch, tokenizer, "pipelines.ddpm.pipeline_ddpm", "schedulers.scheduling_ddpm")
    expected = torch.from_numpy(theirs(batch_size=2, output_type="np").images).permute(0, 3, 1, 2)
    assert expected.std() > 0.05
    torch.testing.assert_close(decode(tokenizer, TOKENS), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("guidance", "prediction"), [(7.5, "epsilon"), (1.0, "v_prediction")])
def test_stable_diffusion_gives_its_own_pipelines_image_under_the_same_noise(
    tmp_path, monkeypatch, guidance, prediction
):
    from diffusers import DDPMScheduler, StableDiffusionPipeline

    tokenizer, prompts = load(write_stable_diffusion(tmp_path, prediction_type=prediction)), ["a red car", "two dogs"]
    theirs = StableDiffusionPipeline.from_pretrained(tmp_path)
    theirs.scheduler = DDPMScheduler.from_config(theirs.scheduler.config, clip_sample=False)
    pipeline = "pipelines.stable_diffusion.pipeline_stable_diffusion"
    feed_noise(monkeypatch, tokenizer, pipeline, "schedulers.scheduling_ddpm")
    timesteps = tokenizer.schedule.timesteps.tolist()
    expected = theirs(prompts, timesteps=timesteps, guidance_scale=guidance, output_type="pt").images
    torch.testing.assert_close(decode(tokenizer, TOKENS, prompts, guidance), expected, atol=1e-4, rtol=0)
    assert (decode(tokenizer, TOKENS, prompts[::-1], guidance) - expected).abs().max() > 1e-3


def test_early_pipelines_keep_every_file_at_the_top_and_may_be_pickled(tmp_path):
    from safetensors.torch import load_file

    expected = decode(load(write_ddpm(tmp_path)), TOKENS)
    for path in list(tmp_path.glob("*/*")):
        path.rename(tmp_path / path.name)
    weights = tmp_path / "diffusion_pytorch_model.safetensors"
    torch.save(load_file(weights), weights.with_suffix(".bin"))
    weights.unlink()
    assert torch.equal(decode(load(tmp_path), TOKENS), expected)


def test_stable_diffusion_loads_from_old_tensor_names_and_from_fp16_variants(tmp_path):
    from safetensors.torch import load_file, save_file

    expected = decode(load(write_stable_diffusion(tmp_path)), TOKENS)
    for path in list(tmp_path.glob("*/*.safetensors")):
        tensors = load_file(path)
        if path.parent.name == "vae":
            for new, old in {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}.items():
                tensors = {name.replace(new, old): tensor for name, tensor in tensors.items()}
        if path.parent.name == "text_encoder":
            tensors = {"text_model." + name.removeprefix("text_model."): tensor for name, tensor in tensors.items()}
            tensors["text_model.embeddings.position_ids"] = torch.arange(24)[None]
        save_file(tensors, path.with_suffix(".fp16.safetensors"), {"format": "pt"})
        path.unlink()
    torch.testing.assert_close(decode(load(tmp_path), TOKENS), expected)


@pytest.mark.parametrize(("version", "side"), [("0.2.2", 64), ("0.9.0.dev0", 32), ("0.30.0", 32)])
def test_the_size_of_early_stable_diffusions_is_corrected_as_diffusers_does(tmp_path, version, side):
    edit_json(write_stable_diffusion(tmp_path) / "unet/config.json", sample_size=32, _diffusers_version=version)
    assert Pipeline(str(tmp_path)).shape == (4, side, side)


def test_weights_may_be_sharded(tmp_path):
    tokenizer = load(write_ddpm(tmp_path))
    expected = decode(tokenizer, TOKENS)
    (tmp_path / "unet/diffusion_pytorch_model.safetensors").unlink()
    tokenizer.unet.to(memory_format=torch.contiguous_format).save_pretrained(tmp_path / "unet", max_shard_size="50KB")
    assert (tmp_path / "unet/diffusion_pytorch_model.safetensors.index.json").is_file()
    torch.testing.assert_close(decode(load(tmp_path), TOKENS), expected)


def test_a_model_with_no_signal_at_its_last_timestep_samples_if_it_predicts_v(tmp_path):
    tokenizer = load(write_ddpm(tmp_path, prediction_type="v_prediction", rescale_betas_zero_snr=True))
    assert decode(tokenizer, TOKENS).std() > 0.05


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("model_index.json", {"_class_name": "StableDiffusionXLPipeline"}, "is a StableDiffusionXLPipeline, which is"),
        ("model_index.json", {"_class_name": "LDMPipeline"}, "is a LDMPipeline, which is not supported"),
        ("unet/config.json", {"num_class_embeds": 10}, "sets num_class_embeds"),
        ("unet/config.json", {"in_channels": 6}, "1 or 3 input channels, got 6"),
        ("unet/config.json", {"layers_per_block": 2}, "does not match its config|Cannot load"),
        ("unet/config.json", {"add_attention": False}, "is left over"),
        ("scheduler/scheduler_config.json", {"thresholding": True}, "without dynamic thresholding"),
        ("scheduler/scheduler_config.json", {"num_train_timesteps": 3}, "allows at most 2 steps, got 5"),
        ("scheduler/scheduler_config.json", {"rescale_betas_zero_snr": True}, "no signal at timestep 39"),
        ("scheduler/scheduler_config.json", {"clip_sample_range": "wide"}, "scheduler_config.json.*wide"),
        ("unet/config.json", {"sample_size": None}, "must give sample_size"),
        ("unet/config.json", {"sample_size": 7}, "Cannot load .*config.json"),
    ],
)
def test_other_layouts_are_refused_by_name(tmp_path, file, changes, message):
    edit_json(write_ddpm(tmp_path) / file, **changes)
    with pytest.raises(SotoError, match=message):
        load(tmp_path)


def test_encoding_comes_nearer_to_an_image_than_chance(tmp_path):
    tokenizer = load(write_ddpm(tmp_path))
    images = decode(tokenizer, TOKENS + 1000)
    tokens = tokenizer.encode(images, tokenizer.start(["", ""], TOKENS[:, 0], Quality(1, 1.0, False)))
    assert all(len(set(row)) == 5 for row in tokens.tolist())
    assert F.mse_loss(decode(tokenizer, tokens), images) < 0.8 * F.mse_loss(decode(tokenizer, TOKENS), images)


@pytest.mark.parametrize("shape", [(3, 8, 8), (4, 12, 6), (1, 5, 7)])
def test_entries_are_independent_standard_normals(shape):
    entries = Codebook(shape, 4)[torch.arange(4000)].flatten(1)
    assert entries.mean(0).abs().max() < 0.08
    assert (entries.T.cov() - torch.eye(entries.shape[1])).abs().max() < 0.1


@given(st.lists(st.integers(0, 2**20), min_size=1, max_size=5), st.sampled_from([1, 2, 4, 16]))
def test_features_are_the_pooled_entry_whatever_the_batch(ids, side):
    codebook, tokens = Codebook((3, 16, 16), side), torch.tensor(ids)
    entries = torch.cat([codebook[token] for token in tokens.split(1)])
    pooled = F.avg_pool2d(entries, 16 // side) * (16 // side)
    torch.testing.assert_close(codebook.features(tokens[None])[0], pooled.flatten(1), atol=1e-5, rtol=0)


def test_the_codebook_never_changes_since_stored_tokens_index_it():
    entry = Codebook((3, 32, 32), 8)[torch.tensor([12345])]
    assert entry[0, :, 7, 9].tolist() == pytest.approx([0.1197, 0.1214, -0.3562], abs=1e-4)


@given(st.integers(1, 60), st.integers(60, 999), st.floats(1, 8))
def test_timesteps_fall_from_the_first(steps, first, power):
    timesteps = spaced_timesteps(steps, first, power)
    assert timesteps[0] == first and timesteps[-1] >= 0
    assert timesteps == sorted(set(timesteps), reverse=True)
