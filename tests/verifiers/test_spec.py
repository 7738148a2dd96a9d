"""The ways to name a verifier, ensembles, and users' own verifiers."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from toy_world import ToyVerifier, ToyWorld, toy_world

from soto_agents import make_agent
from soto_env import Simulator, SotoError, Task, World
from soto_env.tasks import Clause, Record
from soto_env.verifiers import (
    VerifierOptions,
    describe_verifier,
    load_verifier,
    parse_verifier,
    verifier_names,
)
from soto_env.verifiers.likelihood import Likelihood
from soto_env.verifiers.similarity import ClipOptions, DualEncoderOptions
from soto_env.verifiers.spec import BUILT_IN

CLIP = {"name": "clip", "model": "owner/model"}


@pytest.mark.parametrize(
    "spec", [CLIP, "clip:model=owner/model", " clip: model = owner/model", "{name: clip, model: owner/model}"]
)
def test_options(spec):
    assert parse_verifier(spec) == ClipOptions(model="owner/model")


def test_a_repository_is_a_dual_encoder():
    assert parse_verifier("owner/model@v2") == DualEncoderOptions(model="owner/model@v2")


@pytest.mark.parametrize(
    ("spec", "selection"),
    [
        ("2*clip:model=owner/model+likelihood", "sum"),
        ("min-max(2 * clip:model=owner/model + likelihood + 0*siglip)", "min-max"),
        ([CLIP | {"weight": 2}, "likelihood"], "sum"),
        ({"members": [(CLIP, 2), ["likelihood", 1]], "selection": "rank"}, "rank"),
        ("[[clip:model=owner/model, 2], likelihood]", "sum"),
    ],
)
def test_ensembles(spec, selection):
    options = parse_verifier(spec)
    assert options.members == ((parse_verifier(CLIP), 2), (parse_verifier("likelihood"), 1))
    assert options.selection == selection


def test_a_file_can_be_a_member_and_its_weights_multiply(tmp_path):
    (tmp_path / "mine.yaml").write_text("members: [likelihood, {name: likelihood, per_token: false, weight: -3}]")
    ensemble = load_verifier(f"likelihood + 0.5*{tmp_path}/mine.yaml")
    assert ensemble.members == ((Likelihood(True), 1), (Likelihood(True), 0.5), (Likelihood(False), -1.5))


def test_the_papers_ensemble():
    options = parse_verifier("paper")
    assert options.selection == "rank" and parse_verifier("paper:selection=min-max").selection == "min-max"
    assert [weight for _, weight in options.members] == [1] * 8
    assert len({type(member) for member, _ in options.members}) == 8


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("image_reward", "Nearest: 'image-reward'"),
        ("clip:modle=x", "'clip': Unknown setting 'modle'. Nearest: 'model'"),
        ("clip:x", "KEY=VALUE"),
        ("likelihood:per_token=maybe", "per_token"),
        ("dual-encoder", "'model' is missing"),
        ("dreamsim", "unzip https://"),
        ("x*clip", "Bad weight"),
        ("nan*clip", "Bad weight"),
        ("0*clip", "weight is not 0"),
        ("clip+", "Unknown verifier ''"),
        ("best(clip+siglip)", "Bad selection"),
        ("{name: clip", "Cannot read the verifier"),
        ("absent.yaml", "neither a file"),
        ({"name": "json:loads"}, "Unknown verifier"),
        ({"clip": 1}, "needs a 'name'"),
        ({"members": ["clip"], "mode": "rank"}, "Unknown setting 'mode'"),
        ([], "members"),
        (None, "No verifier is set"),
        (3, "not a verifier"),
        (ToyVerifier, "not a verifier"),
        (SimpleNamespace(score=print), "flops"),
    ],
)
def test_mistakes(spec, message):
    with pytest.raises(SotoError, match=message):
        parse_verifier(spec)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("grounded", "needs a GenEval record"),
        ("dino", "dino needs a reference image"),
        ("rank(clip + 2*dreamsim:model=folder)", "dreamsim needs a reference image"),
        (["clip", ["siglip", "grounded"]], "needs a GenEval record"),
    ],
)
def test_a_task_is_checked_without_loading_anything(spec, message, offline):
    with pytest.raises(SotoError, match=message):
        parse_verifier(spec).check(Task("a sunset"))


def test_the_papers_ensemble_takes_a_plain_prompt():
    options = parse_verifier("paper")
    options.check(Task("a sunset"))
    with pytest.raises(SotoError, match="teal"):
        options.check(Task("", Record("colors", (Clause("cat", color="teal"),))))


@pytest.mark.parametrize("spec", [*sorted(BUILT_IN.keys() - {"dreamsim", "dual-encoder"}), "paper", "2*a/b + dino"])
def test_a_description_is_json_that_parses_to_the_same_options(spec):
    assert parse_verifier(json.loads(json.dumps(describe_verifier(spec)))) == parse_verifier(spec)


def test_a_description_follows_the_options_and_not_their_spelling(tmp_path):
    assert describe_verifier("clip") == describe_verifier({"name": "clip", "model": ClipOptions().model})
    (path := tmp_path / "mine.yaml").write_text("members: [clip, [likelihood, 2]]")
    assert (
        describe_verifier(str(path))
        == describe_verifier("clip + 2*likelihood")
        != describe_verifier("clip + likelihood")
    )


class Probe(VerifierOptions):
    def load(self, device, dtype):
        return SimpleNamespace(flops=0, dtype=dtype)


def test_a_registered_verifier_works_in_float32_unless_told_otherwise(monkeypatch):
    monkeypatch.setitem(BUILT_IN, "probe", f"{__name__}:Probe")
    assert load_verifier("probe").dtype == torch.float32 and describe_verifier("probe")["name"] == "probe"
    ensemble = load_verifier({"members": ["probe", "probe:precision=float32"], "precision": "float16"})
    assert [member.dtype for member, _ in ensemble.members] == [torch.float16, torch.float32]


def test_a_worlds_own_verifier_stands_for_its_name_in_an_ensemble():
    own = object()
    ensemble = load_verifier(["likelihood", ["2*sprites"]], own={"sprites": lambda: own})
    assert ensemble.members == ((Likelihood(True), 1), (own, 2))


def test_a_file_that_names_itself(tmp_path):
    (path := tmp_path / "loop.yaml").write_text(f"members: [{path}]")
    with pytest.raises(SotoError, match="nest too deeply"):
        parse_verifier(str(path))


def test_checking_specs_imports_no_model_library():
    names = sorted({*BUILT_IN, "paper"} - {"dreamsim", "dual-encoder"})
    script = f"""import sys; from soto_env.verifiers import parse_verifier
assert "torch" not in sys.modules
parse_verifier({names} + ["dreamsim:model=folder"])
assert not {{"transformers", "open_clip", "timm"}} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_an_installed_package_adds_a_name(tmp_path, monkeypatch):
    (tmp_path / "my_verifiers.py").write_text(
        "from soto_env.verifiers import VerifierOptions\n"
        "class Options(VerifierOptions):\n"
        "    level: int = 1\n"
        "    def load(self, device, dtype): return self.level, device.type, dtype\n"
    )
    (info := tmp_path / "my_verifiers-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: my-verifiers\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[soto_env.verifiers]\nmine = my_verifiers:Options\nodd = my_verifiers\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "mine" in verifier_names()
    assert load_verifier("mine:level=3", "meta") == (3, "meta", torch.float32)
    with pytest.raises(SotoError, match="VerifierOptions subclass"):
        parse_verifier("odd")


def test_likelihood_is_of_the_whole_prefix():
    prefixes = torch.tensor([0.0, -2.0, -6.0]), torch.tensor([0, 1, 4])
    assert load_verifier("likelihood").score_prefixes(*prefixes).tolist() == [0, -2, -1.5]
    assert load_verifier("likelihood:per_token=false").score_prefixes(*prefixes).tolist() == [0, -2, -6]


@pytest.mark.parametrize("selection", ["sum", "rank", "min-max"])
def test_an_ensemble_with_a_live_member_steers_a_search(selection, monkeypatch):
    monkeypatch.setattr(ToyWorld, "load_verifier", World.load_verifier)
    spec = {"members": [(ToyVerifier(), 2), ("likelihood", 0.01)], "selection": selection}
    simulator = Simulator(toy_world(), verifier=spec)
    (answer,) = make_agent("beam").search(simulator, ["a red car"], budget=24)
    image = simulator.draw([answer.task], [answer.seed], [answer.tokens])
    likelihood = (answer.score - 2 * ToyVerifier().score(image, [answer.task]).item()) / 0.01
    assert -6 < likelihood < -1  # The toy prior spreads over 23 tokens.


def test_likelihood_alone_steers_a_search(monkeypatch):
    monkeypatch.setattr(ToyWorld, "load_verifier", World.load_verifier)
    simulator = Simulator(toy_world(), verifier="likelihood")
    direct, beam = (make_agent(name).search(simulator, ["a red car"], budget=24)[0] for name in ("direct", "beam"))
    assert direct.score < beam.score < 0
