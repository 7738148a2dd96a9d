"""Settings merge key by key, and what a run records is what it runs."""

import json
import pickle
from pathlib import Path

import gymnasium as gym
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toy_world import PROMPTS, toy_world

from soto_agents import Beam, Halving, Learned
from soto_agents.layers import combine
from soto_agents.run_config import EvalConfig, RunConfig
from soto_env import Simulator, SotoError, load_world
from soto_env.protocols import Quality
from soto_env.settings import merge, nest

PATHS = st.tuples(*[st.sampled_from("ab")] * 3).map(".".join)


@given(st.lists(st.tuples(PATHS, st.integers())))
def test_each_leaf_takes_its_last_value_and_no_layer_changes(assignments):
    layers = [nest(path, value) for path, value in assignments]
    merged = merge(*layers)
    leaves = {f"{a}.{b}.{c}": v for a, x in merged.items() for b, y in x.items() for c, v in y.items()}
    assert leaves == dict(assignments)
    assert layers == [nest(path, value) for path, value in assignments]


def test_a_partial_quality_keeps_the_rest_of_the_worlds(tmp_path):
    own = load_world("sprites").config.quality
    wanted = Quality(2, own.guidance, own.apg)
    assert Simulator(quality={"steps": 2}).quality == wanted
    assert Simulator(quality={"steps": 2}).variant(quality={"guidance": 3}).quality == Quality(2, 3, own.apg)
    assert Beam(env={"quality": {"steps": 2}}).resolve(Simulator(quality={"apg": own.apg}))[1].quality == wanted
    assert Simulator(quality=None, micro_batch=None).settings == Simulator().settings
    assert gym.make_vec("SoTo/Search-v0", preview={"steps": 2}).frontier.preview == Quality(2, 1, False)
    for head in ("base: sprites", "family: sprites"):
        for tail in ("quality: {steps: 2}", "env: {quality: {steps: 2}}"):
            (tmp_path / "mine.yaml").write_text(f"{head}\n{tail}")
            assert Simulator(tmp_path / "mine.yaml").quality == wanted


def test_a_partial_quality_object_merges_like_a_mapping():
    own, partial = load_world("sprites").config.quality, pickle.loads(pickle.dumps(Quality(steps=2)))
    wanted = Quality(2, own.guidance, own.apg)
    assert Simulator(quality=partial).quality == wanted
    assert Simulator(quality=Quality(1, 3, True)).variant(quality=partial).quality == Quality(2, 3, True)
    assert Beam(env={"quality": partial}).resolve(Simulator())[1].quality == wanted
    assert gym.make_vec("SoTo/Search-v0", preview=partial).frontier.preview == Quality(2, 1, False)
    assert Simulator(quality=Quality(2, 7.5, True)).quality == Quality(2, 7.5, True)
    simulator = Simulator()
    state = simulator.complete(simulator.start(["a photo of a cat"]))
    assert simulator.score(state, partial) == simulator.score(state, wanted)
    assert simulator.price([0], partial).score == simulator.price([0], wanted).score


def test_an_agents_env_keeps_the_rest_of_its_tuned_settings():
    world = toy_world(agents={"beam": {"width": 2, "env": {"schedule": [3, 8], "top_k": 5}}})
    agent, simulator = Beam(env={"top_k": 7, "top_p": 0.5}).resolve(Simulator(world, top_p=0.9))
    assert (agent.width, simulator.schedule, simulator.settings.top_k, simulator.settings.top_p) == (2, (3, 8), 7, 0.9)
    assert len(Beam().plan(Simulator(world), 16)) == 2
    again, same = agent.resolve(simulator)
    assert (again, same.settings) == (agent, simulator.settings)
    assert Beam(env={"prior": "uniform"}).resolve(Simulator(world))[0].width == 5


@pytest.mark.parametrize("agent", [Beam(), Halving()])
def test_num_candidates_caps_the_children_wherever_it_is_set(agent):
    def first_step(world=None, agent=agent, **keywords):
        (answer,) = agent.search(Simulator(world or toy_world(), **keywords), PROMPTS[:1], 200)
        return sum(node.length == 1 for node in answer.trace)

    assert first_step() > 10
    assert first_step(num_candidates=3) == first_step(toy_world(env={"num_candidates": 3})) == 3
    assert first_step(toy_world(agents={agent.name: {"env": {"num_candidates": 3}}})) == 3
    assert first_step(agent=type(agent)(env={"num_candidates": 3})) == 3


def test_naming_what_a_run_recorded_gives_the_same_run(toy_yaml, tmp_path):
    def run(folder, **settings):
        config = {"world": str(toy_yaml), "prompts": PROMPTS[:1], "budget": 100} | settings
        return EvalConfig.parse(config).run(tmp_path / folder)

    plain = run("plain")
    recorded = {"env": plain.manifest.resolved["env"], "settings": plain.manifest.resolved["agent"]}
    named = run("named", **recorded)
    assert named.manifest.resolved == plain.manifest.resolved
    assert named.answer(*named.results()).trace == plain.answer(*plain.results()).trace
    with pytest.raises(SotoError, match=r"num_candidates was \d+, and is now 10"):
        run("plain", env={"num_candidates": 10})


@pytest.mark.parametrize("settings", [{"verifier": "mine.yaml"}, {"extra_verifiers": {"other": "mine.yaml"}}])
def test_an_edited_verifier_file_is_another_verifier(soto, stand_ins, settings):
    def score(weight, folder):
        Path("mine.yaml").write_text(f"members: [{{name: aesthetic, weight: {weight}}}]")
        (result,) = (
            EvalConfig.parse({"world": "toy", "prompts": ["a cat"], "budget": 1} | settings).run(folder).results()
        )
        return result.extra_scores.get("other", result.score)

    first = score(1, "a")
    with pytest.raises(SotoError, match="different settings"):
        score(2, "a")
    assert score(2, "b") == pytest.approx(2 * first)


def test_the_world_names_its_default_agent_and_budget(toy_yaml, tmp_path):
    def agent(**settings):
        return RunConfig.parse(settings).agent

    assert agent() == agent(verifier={"name": "sprites"}, env={"prior": "conditional"}) == Learned.name
    (tmp_path / "sprites.yaml").write_text("base: sprites\noptions: {weights: retrained}")
    others = [{"verifier": "clip"}, {"env": {"prior": "uniform"}}, {"world": str(tmp_path / "sprites.yaml")}]
    assert Learned.name not in [agent(**settings) for settings in others]
    toy_yaml.write_text(toy_yaml.read_text() + "agent: halving\nbudget: 5")
    config = RunConfig.parse({"world": str(toy_yaml)})
    assert (config.agent, config.budget) == ("halving", 5)


def test_a_config_file_lies_beneath_its_worlds_entries_and_the_flags(tmp_path):
    (path := tmp_path / "mine.yaml").write_text(
        "budget: 1\nenv: {top_k: 1, quality: {steps: 1, guidance: 1}}\n"
        "worlds: {sprites: {budget: 2, env: {top_k: 2}}, sprites-grid: {budget: 3}, janus: {budget: 4}}"
    )
    merged = combine({"config": str(path), "world": "sprites-grid"}, {"env.quality.steps": 9})
    assert merged == {"world": "sprites-grid", "budget": 3, "env": {"top_k": 2, "quality": {"steps": 9, "guidance": 1}}}
    assert combine({"config": str(path), "settings.env.top_k": 7})["env"]["top_k"] == 7


def test_options_change_a_verifier_and_a_name_replaces_it():
    clip = {"verifier": {"name": "clip", "model": "a/b"}}
    assert combine(clip, {"verifier": {"name": "aesthetic"}}) == {"verifier": {"name": "aesthetic"}}
    changed = combine({"verifier": "clip"}, {"verifier.model": "c/d"})["verifier"]
    assert (changed["name"], changed["model"]) == ("clip", "c/d")


def test_set_overrides_any_setting_and_leaves_the_prompt_alone(soto):
    Path("mine.yaml").write_text("agent: beam\nbudget: 50\nenv: {top_k: 9, quality: {guidance: 2}}")
    sets = ("--set", "budget=9", "quality.steps=3", "--set", "env.schedule=[2, 5]", "--set", "agent.width=1", "seed=4")
    status, out, _ = soto("search", "--world", "toy", "--config", "mine.yaml", "--json", *sets, "a cat")
    result = json.loads(out)
    assert (status, result["prompt"], result["seed"], len(result["tokens"])) == (0, "a cat", 4, 5)
    assert result["spent"] <= 9
    assert (result["settings"]["top_k"], result["settings"]["quality"]) == (9, {"steps": 3, "guidance": 2, "apg": True})


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("width", "KEY=VALUE"),
        ("env..top_k=1", "KEY=VALUE"),
        ("widht=3", "Nearest: 'width'"),
        ("temprature=1", "Nearest: 'temperature'"),
        ("schedule=[1,", "the value of schedule"),
        ("budget.most=3", "Bad budget"),
        ("env=3", "Bad env"),
        ("settings.env=3", "Bad env"),
        ("world=", "world must be a name"),
        ("world.max_rows=3", "world file"),
        ("agent=3", "not an agent"),
        ("verifier.model=x", "No verifier is set"),
    ],
)
def test_a_bad_assignment_is_named(soto, assignment, message):
    status, out, err = soto("search", "a cat", "--world", "toy", "--set", assignment)
    assert (status, out) == (2, "")
    assert message in err


@pytest.mark.parametrize("world", [None, "", 3, ["sprites"], type(toy_world())])
def test_what_is_no_world_is_named(world):
    with pytest.raises(SotoError, match="world must be a name"):
        gym.make("SoTo/Tokens-v0", world=world)
