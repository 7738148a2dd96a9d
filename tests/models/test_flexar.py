"""The network and its prior: golden numbers, the cache as a value, devices and sizes."""

import gc
import json
import weakref
from functools import cache
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from soto_env.errors import SotoError
from soto_env.models.checkpoint import empty_weights
from soto_env.models.flexar import (
    FlexAR,
    FlexARConfig,
    FlexARPrior,
    class_label,
    labels,
    load_flexar,
    save_flexar,
    text,
)

GOLDEN = Path(__file__).parents[1] / "golden" / "flexar-tiny"
T2I, C2I = load_file(GOLDEN / "expected.safetensors"), load_file(GOLDEN / "c2i" / "expected.safetensors")
PROMPTS = ["a red cube", "a photo of two dogs left of a blue bench", ""]
CLASSES = [*map(str, C2I["labels"].tolist()), ""]


class GoldenEncoder:
    def __init__(self):
        self.seen = []

    def encode(self, prompts):
        self.seen += prompts
        rows = [PROMPTS.index(prompt) for prompt in prompts]
        return T2I["text_hidden"][rows], T2I["text_mask"][rows]


@cache
def golden(kind, **where):
    """Return a prior, its prompts, its expected tensors and their guidance."""
    if kind == "t2i":
        return FlexARPrior.load(GOLDEN, GoldenEncoder(), **where), PROMPTS, T2I, 3.0
    return FlexARPrior.load(GOLDEN / "c2i", **where), CLASSES, C2I, 1.5


def decode(prior, prompts, tokens, guidance):
    state = prior.start(prompts, guidance)
    logits = [prior.logits(state)]
    for column in tokens.T:
        state = prior.extend(state, column)
        logits.append(prior.logits(state))
    return torch.stack(logits, dim=1)


def uncached(kind, conditions, prefixes, guidance):
    """Return guided next-token logits from whole sequences. Condition 2 is the empty one."""
    model = golden(kind)[0].model
    tokens = torch.tensor([prefix + [0] * (15 - len(prefix)) for prefix in prefixes])

    def branch(rows):
        if kind == "t2i":
            logits = model(tokens, T2I["text_hidden"][rows], T2I["text_mask"][rows])
        else:
            logits = model(tokens, labels=torch.tensor([*C2I["labels"], -1])[rows])
        return logits[range(len(rows)), [len(prefix) for prefix in prefixes]]

    cond, uncond = branch(list(conditions)), branch([2] * len(prefixes))
    return uncond + guidance * (cond - uncond)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


both_kinds = pytest.mark.parametrize("kind", ["t2i", "c2i"])


def test_teacher_forcing_matches_the_reference():
    model = load_flexar(GOLDEN)
    assert_close(model.text_mlp(T2I["text_hidden"]), T2I["text_projected"])
    assert_close(model.inputs(model.embedding(T2I["tokens"])), T2I["input_embeddings"])
    assert_close(model(T2I["tokens"], T2I["text_hidden"][:2], T2I["text_mask"][:2]), T2I["logits_cond"])
    assert_close(load_flexar(GOLDEN / "c2i")(C2I["tokens"], labels=C2I["labels"]), C2I["logits_cond"])


@both_kinds
def test_cached_decoding_matches_the_reference(kind):
    prior, prompts, expected, guidance = golden(kind)
    assert_close(decode(prior, prompts[:2], expected["tokens"], 1), expected["logits_cond"])
    assert_close(decode(prior, ["", ""], expected["tokens"], 1), expected["logits_uncond"])
    assert_close(decode(prior, prompts[:2], expected["tokens"], 0), expected["logits_uncond"])
    assert_close(decode(prior, prompts[:2], expected["tokens"], guidance), expected["logits_cfg"])


def test_greedy_generation_matches_the_reference():
    best = decode(golden("t2i")[0], PROMPTS[:2], T2I["greedy_tokens"][:, :-1], 3).log_softmax(-1).max(-1)
    assert torch.equal(best.indices, T2I["greedy_tokens"])
    assert_close(best.values.sum(-1), T2I["greedy_logprob"])


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.sampled_from(["t2i", "c2i"]), st.sampled_from([1, 3.0]), st.randoms(use_true_random=True))
def test_every_cache_keeps_its_meaning_under_any_interleaving(kind, guidance, random):
    prior, prompts, _, _ = golden(kind)

    def start(count):
        conditions = random.choices(range(3), k=count)
        return prior.start([prompts[c] for c in conditions], guidance), [(c, []) for c in conditions]

    def fork(state, rows, index):
        return state[torch.tensor(index, dtype=torch.long)], [rows[i] for i in index]

    def join(*parts):
        return prior.join([state for state, _ in parts]), [row for _, rows in parts for row in rows]

    history = [start(random.randint(1, 12))]
    for operation in random.choices(["extend", "fork", "join", "reset"], [6, 1, 1, 3], k=30):
        state, rows = history[-1] if random.random() < 0.8 else random.choice(history)
        if operation == "extend" and all(len(prefix) < 15 for _, prefix in rows):
            tokens = random.choices(range(97), k=len(rows))
            rows = [(c, [*prefix, token]) for (c, prefix), token in zip(rows, tokens, strict=True)]
            history.append((prior.extend(state, torch.tensor(tokens)), rows))
        elif operation == "join" and len(rows) < 16:
            history.append(join((state, rows), random.choice(history)))
        elif operation == "reset":
            newcomer = start(1) if random.random() < 0.5 else fork(*random.choice(history), [0])
            history.append(join(fork(state, rows, random.sample(range(len(rows)), len(rows) - 1)), newcomer))
        else:
            history.append(fork(state, rows, random.choices(range(len(rows)), k=random.randint(1, 12))))

    # One more token makes every cache, however old, read its keys and values again.
    results = []
    for state, rows in history:
        state, short = fork(state, rows, [i for i, (_, prefix) in enumerate(rows) if len(prefix) < 15])
        results.append((prior.extend(state, torch.full((len(short),), 5)), [(c, [*p, 5]) for c, p in short]))
    state, rows = join(history[-1], *results)
    assert_close(prior.logits(state), uncached(kind, *zip(*rows, strict=True), guidance))


def stored_bytes(state):
    return sum(layer.nbytes for store in set(state.stores) for layer in store.layers)


def test_only_rows_that_lose_their_tip_are_copied():
    prior, tokens = golden("t2i")[0], torch.arange(8)
    state = prior.extend(prior.start(PROMPTS[:2] * 4, 3), tokens)
    store = state.stores[0]
    assert set(state[torch.arange(8).repeat(100)].stores) == {store}
    assert prior.extend(state[tokens.flip(0)], tokens).stores[0] is store
    assert prior.extend(state, tokens).stores[0] is not store

    def reset_one(state):
        return prior.extend(prior.join([state[tokens[1:]], prior.start(PROMPTS[:1], 3)]), tokens)

    state = reset_one(state)
    assert reset_one(state).stores[0] is state.stores[0]


def test_memory_follows_the_length_and_is_freed_with_the_cache():
    prior = golden("t2i")[0]
    state, sizes = prior.start(PROMPTS, 3), []
    for length in range(1, 16):
        state = prior.extend(state, torch.arange(3))
        sizes.append(stored_bytes(state))
        assert sizes[-1] == 3 * prior.cache_bytes(length, 3) == 6 * prior.cache_bytes(length, 1)
    assert sizes[-1] == 4 * sizes[0] == 3 * (2 * 2 * 2 * 48 * 16 * 4)
    store = weakref.ref(state.stores[0])
    del state
    gc.collect(0)
    assert store() is None


def test_each_prompt_is_encoded_once():
    encoder = GoldenEncoder()
    prior = FlexARPrior.load(GOLDEN, encoder)
    prior.start(PROMPTS * 3, 3)
    prior.start(PROMPTS[:1], 1)
    pooled = prior.embed_prompts([PROMPTS[0], "", PROMPTS[0]])
    assert sorted(encoder.seen) == sorted(PROMPTS)
    first, empty = T2I["text_hidden"][0, :6].mean(0), T2I["text_hidden"][2, 0]
    assert_close(pooled, torch.stack([first, empty, first]))


def test_forgotten_prompts_are_encoded_again_and_stay_valid(monkeypatch):
    monkeypatch.setattr(text, "CACHE_BYTES", 1)
    encoder = GoldenEncoder()
    prior = FlexARPrior.load(GOLDEN, encoder)
    for _ in range(2):
        assert_close(decode(prior, PROMPTS[:2], T2I["tokens"], 3), T2I["logits_cfg"])
    assert encoder.seen == ["", *PROMPTS[:2] * 2]


@both_kinds
def test_empty_batches(kind):
    prior, prompts, _, _ = golden(kind)
    assert prior.logits(prior.extend(prior.start([], 3), torch.arange(0))).shape == (0, 97)
    assert prior.embed_prompts([]).shape == prior.embed_prompts(prompts)[:0].shape


@both_kinds
def test_a_prompts_embedding_is_the_mean_of_its_vectors(kind):
    prior, prompts, _, _ = golden(kind)
    vectors, mask = prior.encode_prompts(prompts * 2)
    assert_close((vectors * mask[..., None]).sum(1) / mask.sum(1, keepdim=True), prior.embed_prompts(prompts * 2))


@both_kinds
def test_many_tokens_in_one_pass_equal_one_at_a_time(kind):
    prior, prompts, _, guidance = golden(kind)
    tokens = torch.arange(3 * 9).view(3, 9)
    expected = decode(prior, prompts, tokens, guidance)
    order = torch.tensor([2, 0, 0, 1])
    state, first = prior.extend_many(prior.start(prompts, guidance), tokens[:, :3])
    state, second = prior.extend_many(state[order], tokens[order, 3:8])
    last = [prior.logits(state), prior.logits(prior.extend(state, tokens[order, 8]))]
    assert_close(torch.cat([first[order], second[:, :-1], torch.stack(last, 1)], 1), expected[order, 1:])
    assert_close(second[:, -1], last[0])


def test_misuse_is_refused():
    prior = golden("t2i")[0]
    with pytest.raises(SotoError, match="past 15 tokens"):
        decode(prior, PROMPTS, torch.zeros(3, 16, dtype=torch.long), 3)
    with pytest.raises(SotoError, match="each of 3 rows"):
        prior.extend(prior.start(PROMPTS, 3), torch.arange(1))
    with pytest.raises(SotoError, match="one guidance"):
        prior.join([prior.start(PROMPTS, 3), prior.start(PROMPTS, 2)])
    with pytest.raises(SotoError, match="finite"):
        prior.start(PROMPTS, float("nan"))
    with pytest.raises(SotoError, match="needs a text encoder"):
        FlexARPrior.load(GOLDEN)


def test_class_prompts(tmp_path, monkeypatch):
    names = {1: "goldfish, Carassius auratus", 134: "crane", 207: "golden retriever", 517: "crane"}
    (tmp_path / "config.json").write_text(json.dumps({"id2label": names}))
    monkeypatch.setattr(labels, "NAMES_REPOSITORY", tmp_path)
    monkeypatch.setattr(labels, "_imagenet_names", labels._imagenet_names.__wrapped__)
    prompts = ["", "0", " 999", "Golden  Retriever", "goldfish", "carassius auratus"]
    assert [class_label(prompt, 1000) for prompt in prompts] == [-1, 0, 999, 207, 1, 1]
    for prompt, message in [("1000", "0 to 999"), ("-1", "0 to 999"), ("crane", "134, 517"), ("goldfsh", "'goldfish'")]:
        with pytest.raises(SotoError, match=message):
            class_label(prompt, 1000)
    with pytest.raises(SotoError, match="0 to 9 "):
        class_label("goldfish", 10)
    worded = [labels.class_prompt(prompt, 1000) for prompt in ["1", "517", "Goldfish"]]
    assert worded == ["goldfish", "crane (517)", "Goldfish"]
    assert [class_label(prompt, 1000) for prompt in worded] == [1, 517, 1]


@both_kinds
def test_bfloat16_is_close(kind):
    prior, prompts, expected, guidance = golden(kind, dtype=torch.bfloat16)
    logits = decode(prior, prompts[:2], expected["tokens"], guidance)
    assert logits.dtype == prior.embed_prompts(prompts).dtype == torch.float32
    assert (logits - expected["logits_cfg"]).norm() < 0.03 * expected["logits_cfg"].norm()
    assert (logits != logits.bfloat16()).float().mean() > 0.99  # Rounded logits would tie.


def shuffle_and_extend(prior, prompts, guidance, device):
    tokens = torch.arange(5, device=device)
    state = prior.extend(prior.start(prompts, guidance), tokens[:3])
    state = prior.join([state[torch.tensor([2, 0, 0])], prior.start(prompts[:2], guidance)])
    return prior.logits(prior.extend(prior.extend(state, tokens), tokens))


class OneDevice(TorchFunctionMode):
    """Fails where CUDA would, since many meta kernels accept a mix of devices."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func not in (torch.Tensor.to, torch.Tensor.__getitem__):
            devices = {x.device for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
            assert len(devices) <= 1, func
        return func(*args, **(kwargs or {}))


@both_kinds
def test_no_stray_cpu_tensors_or_reads_from_the_device(kind):
    prior, prompts, _, guidance = golden(kind, device="meta")
    with OneDevice():
        logits = shuffle_and_extend(prior, prompts, guidance, "meta")
        assert logits.is_meta and logits.shape == (5, 97)
        assert prior.embed_prompts(prompts).is_meta


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.03)])
@both_kinds
def test_cuda_agrees_with_the_cpu(kind, dtype, tolerance):
    prior, prompts, expected, guidance = golden(kind, device="cuda", dtype=dtype)
    for actual, wanted in [
        (decode(prior, prompts[:2], expected["tokens"].cuda(), guidance), expected["logits_cfg"]),
        (shuffle_and_extend(prior, prompts, 3, "cuda"), shuffle_and_extend(golden(kind)[0], prompts, 3, "cpu")),
    ]:
        assert (actual.cpu() - wanted).norm() < tolerance * wanted.norm()


def released_size(depth, mlp_width):
    width = 64 * depth
    sizes = {"vocab_size": 64_000, "max_length": 256, "text_width": 2048}
    with empty_weights():
        return FlexAR(FlexARConfig(width=width, depth=depth, heads=depth, mlp_width=mlp_width, **sizes))


@pytest.mark.parametrize(
    ("depth", "mlp_width", "published"), [(12, 2048, 113e6), (18, 3072, 382e6), (26, 4437, 1.15e9), (36, 6144, 3.06e9)]
)
def test_full_sizes_have_the_published_parameter_counts(depth, mlp_width, published):
    blocks = released_size(depth, mlp_width).blocks
    assert sum(p.numel() for p in blocks.parameters()) == pytest.approx(published, rel=0.003)


def test_flops_of_the_largest_model():
    class Blank:
        def encode(self, prompts):
            return torch.zeros(len(prompts), 1, 2048), torch.ones(len(prompts), 1)

    prior = FlexARPrior(released_size(36, 6144), Blank())
    trunk, head, attention = 2 * 14 * 36 * 2304**2, 2 * 64_000 * 2304, 4 * 36 * 2304
    assert prior.flops(0, 1) == trunk + attention + head
    assert prior.flops(255, 3) == 2 * (trunk + 256 * attention) + head


def test_every_parameter_gets_a_gradient():
    model = load_flexar(GOLDEN).requires_grad_()
    model(T2I["tokens"], T2I["text_hidden"][:2], T2I["text_mask"][:2]).logsumexp(-1).sum().backward()
    assert [name for name, p in model.named_parameters() if not p.grad.norm() > 0] == []


@pytest.mark.hub
def test_t5_from_the_name_in_the_config(tmp_path):
    config = FlexARConfig(vocab_size=9, max_length=4, width=16, depth=1, heads=2, mlp_width=8, text_width=512)
    save_flexar(FlexAR(config), tmp_path, text_model="google/flan-t5-small", text_length=16)
    prior = FlexARPrior.load(tmp_path)
    encoder = prior._encode.encoder
    hidden, mask = encoder.encode(PROMPTS)
    assert torch.equal(mask, T2I["text_mask"][:, :13].bool())
    assert_close(prior.embed_prompts(PROMPTS[:1])[0], hidden[0, :6].mean(0))
    with pytest.warns(UserWarning, match="first 16 tokens"):
        assert encoder.encode(["dog " * 40])[1].shape == (1, 16)


def test_a_folder_without_a_t5_is_named(tmp_path):
    with pytest.raises(SotoError, match=f"{tmp_path.name} lacks config.json"):
        text.T5Encoder(tmp_path, 16, "cpu", torch.float32)
