"""LlamaGen, Infinity, TiTok and Semanticist against their authors' code.

`golden/authors.safetensors` holds what that code gave on the CPU in float32, for the weights and inputs of these tests.
`golden/authors.json` holds digests of the names and shapes of the authors' models under the released configs.
Flash attention was replaced by torch's, and each sampler's random numbers by those that our tokens stand for.
"""

import hashlib
import json
from dataclasses import replace

import pytest
import tiny_releases
import torch
import yaml
from pretend_cuda import PretendCuda
from safetensors.torch import load_file
from tiny_releases import noise
from tiny_worlds import GOLDEN, Brightness

from soto_agents import Beam, Lookahead
from soto_env import load_world
from soto_env.errors import SotoError
from soto_env.models.checkpoint import empty_weights
from soto_env.models.infinity.config import InfinityConfig
from soto_env.models.infinity.network import Infinity
from soto_env.models.infinity.tokenizer import InfinityTokenizer
from soto_env.models.pickles import fill, stored_shapes
from soto_env.protocols import Quality
from soto_env.search import Simulator

EXPECTED = load_file(GOLDEN / "authors.safetensors")
DIGESTS = json.loads((GOLDEN / "authors.json").read_text())
TOKENS = torch.arange(18).view(2, 9) * 7 % 64
IMAGES = noise("images", 2, 3, 6, 6).sigmoid()
GUIDED = Quality(1, 3.0, False)


class Text:
    """Gives a prompt one fixed vector for each of its words."""

    def __init__(self, width):
        self.width = width

    def encode(self, prompts):
        return noise(prompts[0], 1, len(prompts[0].split()), self.width), None


def close(found, name):
    torch.testing.assert_close(found, EXPECTED[name], atol=1e-4, rtol=0)


@pytest.fixture
def tiny(tmp_path, downloads):
    def load(base, device="cpu", **more):
        (tmp_path / "world.yaml").write_text(yaml.safe_dump(tiny_releases.write(base, tmp_path, downloads) | more))
        return load_world(tmp_path, device)

    return load


@pytest.mark.parametrize("world", DIGESTS)
def test_full_size_tensors_are_the_authors(world):
    found = [json.dumps(shapes, sort_keys=True).encode() for shapes in tiny_releases.layouts(world).values()]
    assert [hashlib.sha256(text).hexdigest()[:16] for text in found] == DIGESTS[world]


@pytest.mark.parametrize(
    ("name", "prompts"), [("llamagen-c2i", ["3", "207"]), ("llamagen-t2i", ["A (red) car", "dog"])]
)
def test_llamagen_prior(name, prompts, tiny):
    prior = tiny(name).prior
    prior._text = Text(24)
    caches = [prior.start(prompts, 4.0)]
    for column in TOKENS.T[:-1]:
        caches.append(prior.extend(caches[-1], column))
    close(torch.stack([prior.logits(cache) for cache in caches], 1), name)
    parallel = prior.extend_many(caches[0], TOKENS[:, :-1])[1]
    torch.testing.assert_close(parallel, EXPECTED[name][:, 1:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["llamagen-c2i", "titok-l32", "one-d-piece"])
def test_one_pass_tokenizers(name, tiny):
    tokenizer = tiny(name).detokenizer
    lengths = torch.tensor([tokenizer.max_length, 3])
    tokens = TOKENS[:, : tokenizer.max_length].clone()
    tokens[1, 3:] = -1
    close(tokenizer.decode(tokens, lengths, None, None, Quality()), f"{name}.images")
    assert torch.equal(tokenizer.encode(IMAGES), EXPECTED[f"{name}.ids"])


@pytest.mark.parametrize(("cache_bytes", "passes"), [(1e9, 4), (0, 1 + 2 + 3 + 4)])
def test_infinity_with_and_without_room_for_its_cache(cache_bytes, passes, tiny):
    # The authors pool the text with one head for each 128 channels.
    with empty_weights():
        model = Infinity(InfinityConfig.parse(tiny_releases.SIZES["infinity-2b"] | {"text_width": 256}))
    fill(model, tiny_releases.weights(stored_shapes(model)), GOLDEN, "cpu")
    infinity = InfinityTokenizer(model, tiny("infinity-2b").detokenizer.decoder, Text(256), 0.5, cache_bytes)
    calls = []
    model.register_forward_hook(lambda *_: calls.append(1))
    cache = infinity.start(["a red car"], None, GUIDED)
    for scale in range(4):
        siblings = infinity.prepare(cache[torch.tensor([0, 0])])
        close(siblings.prefixes[0].scales[-1].odds, f"infinity.odds.{scale}")
        cache = infinity.extend(siblings, TOKENS[:, scale])
        assert infinity.last_logprobs(cache)[0].item() == pytest.approx(
            EXPECTED["infinity.logprobs"][scale].item(), abs=1e-3
        )
    images = infinity.render(cache, GUIDED)
    close(images[0], "infinity.image")
    assert not torch.allclose(images[0], images[1]) and len(calls) == passes
    with pytest.raises(SotoError, match="one scale"):
        infinity.start(["a red car"], None, replace(GUIDED, steps=2))


@pytest.mark.parametrize("guidance", [1.0, 3.0])
def test_semanticist(guidance, tiny):
    semanticist, quality = tiny("semanticist").detokenizer, Quality(6, guidance, False)
    caches = [semanticist.start(["3", "207"], torch.tensor([5, 6]), quality)]
    for column in TOKENS.T[:4]:
        caches.append(semanticist.extend(semanticist.prepare(caches[-1]), column))
    close(caches[-1].slots, "semanticist.slots")
    mixed = semanticist.join([caches[4][torch.tensor([0])], caches[2][torch.tensor([1])]])
    close(semanticist.render(mixed, quality), f"semanticist.images.{guidance}")


def test_likelihood_is_that_of_infinitys_bits(tiny):
    simulator = Simulator(tiny("infinity-2b", env={"schedule": "single"}), {"name": "likelihood", "per_token": False})
    state = simulator.extend(simulator.start(["a red car"] * 2, [0, 1]), 4)
    infinity = simulator.world.detokenizer
    cache, total = infinity.start(["a red car"] * 2, None, GUIDED), 0
    for column in state.tokens.T:
        cache = infinity.extend(infinity.prepare(cache), column)
        total += infinity.last_logprobs(cache)
    assert torch.allclose(simulator.score(state), total) and total[0] != total[1]


@pytest.mark.parametrize(("name", "expected"), [("infinity-2b", 0), ("semanticist", 2), ("one-d-piece", 2)])
def test_likelihood_is_refused_where_it_is_constant(name, expected, tiny, soto, tmp_path):
    tiny(name, env={"schedule": [2, 4]})
    status, _, error = soto(
        "search", "a red car", "--world", str(tmp_path), "--verifier", "likelihood", "--budget", "4"
    )
    assert status == expected and ("equally likely" in error) == bool(expected)


@pytest.mark.parametrize("name", ["infinity-2b", "semanticist"])
def test_a_prior_inside_the_detokenizer_does_not_make_beam_training_free(name):
    assert Beam().defaults(Simulator(name, device="cpu")) == {}


@pytest.mark.parametrize("name", tiny_releases.SIZES)
def test_a_search_in_bfloat16_keeps_its_tensors_on_the_device(name, tiny, monkeypatch):
    monkeypatch.setattr("soto_env.worlds.memory.available_bytes", lambda device: 1e10)
    with PretendCuda():
        world = tiny(name, "cuda", quality={"steps": 1}, env={"schedule": [1, 2, 4]})
        (answer,) = Lookahead(lookahead=1).search(Simulator(world, Brightness()), ["207"], budget=8)
    assert world.dtype == torch.bfloat16 and 0 < answer.score < 1


def test_a_file_that_does_not_fit_or_holds_code_is_refused(tiny, tmp_path):
    world = tiny("llamagen-c2i")
    saved = torch.load(tmp_path / "c2i_L_256.pt", weights_only=False)
    torch.save({"model": saved["model"] | {"extra": torch.zeros(1)}}, tmp_path / "c2i_L_256.pt")
    with pytest.raises(SotoError, match="tensor extra is left over"):
        world.load_prior()
    torch.save(saved | {"args": Text(1)}, tmp_path / "c2i_L_256.pt")
    with pytest.raises(SotoError, match="more than tensors"):
        world.load_prior()
