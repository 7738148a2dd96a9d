import json
import shutil

import pytest
import torch

from soto_env import SotoError, load_world
from soto_env.models.janus import Janus, JanusPrior
from soto_env.protocols import Quality

PROMPTS = ["a photo of a red car", " two dog "]
TOKENS = torch.arange(18).view(2, 9) * 11


@pytest.fixture(scope="module")
def theirs(downloads):
    from transformers import JanusForConditionalGeneration

    return JanusForConditionalGeneration.from_pretrained(downloads / "janus").requires_grad_(False)


@pytest.fixture
def ours(downloads):
    return load_world(downloads / "janus", "cpu")


def uncached_logits(model, ids, tokens):
    x = torch.cat(
        [model.get_input_embeddings()(torch.tensor(ids)), model.prepare_embeddings_for_image_generation(tokens)]
    )
    return model.model.generation_head(model.model.language_model(inputs_embeds=x[None]).last_hidden_state[0, -1])


@pytest.mark.parametrize("guidance", [1, 5])
def test_forked_and_joined_rows_have_the_logits_of_transformers(ours, theirs, guidance):
    # <bos> <|User|> : the words <|Assistant|> : <begin_of_image>
    ids = [[0, 3, 6, 7, 8, 9, 7, 10, 12, 4, 6, 2], [0, 3, 6, 14, 13, 4, 6, 2]]
    prior = ours.prior
    root = prior.start(PROMPTS, guidance)
    forked = prior.extend(root[torch.tensor([1, 0, 1])], torch.tensor([5, 6, 7]))
    cache = prior.extend(prior.join([forked, root]), torch.arange(5))
    rows = [(1, [5, 0]), (0, [6, 1]), (1, [7, 2]), (0, [3]), (1, [4])]
    for logits, (prompt, tokens) in zip(prior.logits(cache), rows, strict=True):
        blank = [0, *[1] * (len(ids[prompt]) - 2), 2]
        cond, uncond = (uncached_logits(theirs, branch, torch.tensor(tokens)) for branch in (ids[prompt], blank))
        torch.testing.assert_close(logits, uncond + guidance * (cond - uncond), atol=1e-4, rtol=0)


def test_many_tokens_in_one_pass_equal_one_at_a_time(ours):
    prior = ours.prior
    cache = prior.start(PROMPTS, 5)
    longer, logits = prior.extend_many(cache, TOKENS[:, :4])
    logits = torch.cat([logits, prior.logits(prior.extend(longer, TOKENS[:, 4]))[:, None]], 1)
    for index in range(5):
        cache = prior.extend(cache, TOKENS[:, index])
        torch.testing.assert_close(logits[:, index], prior.logits(cache), atol=1e-4, rtol=0)


def test_logits_keep_full_precision_in_bfloat16(downloads, ours):
    half = JanusPrior(Janus(downloads / "janus"), torch.device("cpu"), torch.bfloat16)
    logits, exact = (prior.logits(prior.extend(prior.start(PROMPTS, 1), TOKENS[:, 1])) for prior in (half, ours.prior))
    assert (logits - exact).norm() < 0.05 * exact.norm()
    assert (logits != logits.bfloat16()).float().mean() > 0.99


def test_a_prefix_decodes_as_a_grid_padded_with_id_0(ours, theirs):
    images = ours.detokenizer.decode(TOKENS, torch.tensor([9, 4]), torch.empty(1, 0), torch.zeros(2).long(), Quality())
    padded = TOKENS.clone()
    padded[1, 4:] = 0
    expected = ((theirs.decode_image_tokens(padded).permute(0, 3, 1, 2) + 1) / 2).clamp(0, 1)
    torch.testing.assert_close(images, expected)
    assert ours.detokenizer.encode(images).shape == (2, 9)


def test_what_search_does_not_need_stays_unread(ours):
    assert ours.prior.vocab_size == ours.detokenizer.vocab_size == 200
    assert all(weight.is_meta for weight in ours._janus.model.vision_model.parameters())


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda c: c.update(model_type="multi_modality"), "DeepSeek's own layout"),
        (lambda c: c["text_config"].update(num_key_value_heads=1), "num_key_value_heads"),
        (lambda c: c["text_config"].update(num_hidden_layers=1), r"layers\.1\..* is left over"),
        (lambda c: c["text_config"].update(intermediate_size=40), "has shape"),
    ],
)
def test_a_wrong_config_is_refused(downloads, tmp_path, edit, message):
    path = shutil.copytree(downloads / "janus", tmp_path / "janus") / "config.json"
    config = json.loads(path.read_text())
    edit(config)
    path.write_text(json.dumps(config))
    with pytest.raises(SotoError, match=message):
        load_world(path.parent, "cpu").load_prior()


@pytest.mark.parametrize(("width", "depth", "mlp", "billions"), [(2048, 24, 5632, 1.5), (4096, 30, 11008, 7)])
def test_full_sizes_have_the_published_parameter_counts(tmp_path, width, depth, mlp, billions):
    text = {"model_type": "llama", "vocab_size": 102_400, "hidden_size": width, "intermediate_size": mlp}
    text |= {"num_hidden_layers": depth, "num_attention_heads": width // 128}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "janus", "text_config": text}))
    janus = Janus(tmp_path)
    language, vq = (
        sum(w.numel() for w in part.parameters()) for part in (janus.model.language_model, janus.model.vqmodel)
    )
    # The paper's round figures for the language models, and that of LlamaGen's VQ-16, which Janus uses.
    assert (language / 1e9, vq / 1e6) == (pytest.approx(billions, rel=0.08), pytest.approx(72, abs=0.5))
    assert (janus.vocab_size, janus.max_length) == (16_384, 576)


def test_a_prompts_vectors_are_its_token_embeddings(ours, theirs):
    vectors, mask = ours.prior.encode_prompts(PROMPTS)
    assert mask.sum(1).tolist() == [12, 8]
    torch.testing.assert_close(vectors[1, :8], theirs.get_input_embeddings().weight[[0, 3, 6, 14, 13, 4, 6, 2]])
