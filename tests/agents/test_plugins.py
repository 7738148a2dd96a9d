"""A user's own agents, verifiers and worlds: from files, entry points and objects."""

import json
import os
import pickle
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from toy_world import PROMPTS, toy_world

from soto_agents import Beam, PolicyAgent, load_plugin, make_agent
from soto_agents.run_config import EvalConfig
from soto_env import Simulator, SotoError, plugins
from soto_env.code_digest import digest_code

EXAMPLE = Path(__file__).parents[2] / "examples" / "write_an_agent.py"
EVAL = ("eval", "--prompts", "prompts.txt", "--budget", "4", "--json", "--plugin", "mine.py")
PLUGIN = """
from __future__ import annotations

from dataclasses import dataclass

from toy_world import ToyWorld

from soto_agents import Beam, BestOfN, PolicyAgent, SearchAgent
from soto_env.verifiers import VerifierOptions

print("Loading.")
CALLS = []
MODEL = None


class FewSamplesAgent(SearchAgent):
    count: int = 2

    def solve(self, simulator, tasks, budget, seed):
        global MODEL
        MODEL = MODEL or "Loaded on first use."
        CALLS.append(seed)
        print("Searching.")
        for turn in range(self.count):
            simulator.score(simulator.complete(simulator.start(tasks, seed + turn)))


@dataclass
class Plain:
    samples: int = 1

    def search(self, env, tasks, budget, seed):
        return BestOfN(samples=self.samples).search(env, tasks, budget, seed)


narrow = Beam(width=1)
last_pick = PolicyAgent(lambda obs: obs["candidates"].argmax(1), env={"reward": "final"})


class Brightness:
    flops = 10

    def score(self, images, tasks):
        return 1 * images.mean((1, 2, 3))


class ScaledOptions(VerifierOptions):
    scale: float = 1

    def load(self, device, dtype):
        verifier = Brightness()
        verifier.score = lambda images, tasks: self.scale * images.mean((1, 2, 3))
        return verifier


class ShortWorld(ToyWorld):
    defaults = {"options": {"max_length": 3}, "quality": {"steps": 2, "guidance": 1}, "agent": "few-samples"}
"""


@pytest.fixture(autouse=True)
def files(soto, monkeypatch):
    monkeypatch.setattr(plugins, "_LOADED", {})
    monkeypatch.setattr(plugins, "_INITIAL", {})
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("mine.py").write_text(PLUGIN)
    Path("prompts.txt").write_text("\n".join(PROMPTS))


def searched(soto, *flags):
    status, out, err = soto("search", "a cat", "--budget", "8", "--json", "--plugin", "mine.py", *flags)
    assert status == 0, err
    return json.loads(out)


def test_a_plugin_names_its_agents_verifiers_and_worlds(soto):
    result = searched(soto, "--world", "short", "--set", "count=3")
    assert (len(result["tokens"]), result["spent"]) == (3, 3)
    assert searched(soto, "--world", "toy", "--agent", "plain", "--set", "samples=5")["spent"] == 5
    assert (make_agent("narrow", ratio=3), make_agent("last-pick").name) == (Beam(width=1, ratio=3), "policy")
    once, thrice = (
        searched(soto, "--world", "short", "--verifier", spec)["score"]
        for spec in ("brightness", "brightness + scaled:scale=2")
    )
    assert thrice == pytest.approx(3 * once)


@pytest.mark.parametrize(
    "flags",
    [("--world", "short", "--agent", "direct")]
    + [("--world", "toy", "--agent", name) for name in ("few-samples", "plain", "last-pick")]
    + [("--world", "toy", "--verifier", name) for name in ("brightness", "scaled")],
)
def test_a_run_resumes_until_its_plugin_is_edited(soto, flags):
    for _ in range(2):
        assert soto(*EVAL, *flags, "--out", "run")[0] == 0
    before = Path("run/results.jsonl").read_text()
    Path("mine.py").write_text(PLUGIN.replace("CALLS = []", "CALLS = [1]"))
    status, _, err = soto(*EVAL, *flags, "--out", "run")
    assert (status, "code" in err, Path("run/results.jsonl").read_text()) == (2, True, before)


def test_an_edit_changes_what_uses_the_plugin_and_nothing_else(soto):
    def run(*flags):
        return json.loads(soto(*EVAL, "--world", "toy", "--agent", "direct", *flags)[1])

    other, mine = run(), run("--verifier", "brightness")
    Path("mine.py").write_text(PLUGIN.replace("1 * images", "2 * images"))
    assert run()["out"] == other["out"]
    assert run("--verifier", "brightness")["score"] == pytest.approx(2 * mine["score"])


def test_a_new_process_notices_an_edit_to_a_file_that_the_plugin_imports():
    Path("mine.py").write_text("import helper\nclass Mine:\n  def run(self): return helper.choose({'a', 'b'})")
    code = (
        "from soto_env.plugins import *; from soto_env.code_digest import digest_code; import sys\n"
        "load_plugin('mine.py'); mine = dict(loaded_plugins()[0].members())['mine']; print(digest_code(mine))\n"
        "sys.modules['helper'].LIMIT = 2; print(digest_code(mine))"
    )
    Path("helper.py").write_text("LIMIT = 1\ndef choose(names): return len(names) in {'x', 'y', LIMIT}")
    first, changed = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    load_plugin("mine.py")
    assert digest_code(dict(plugins.loaded_plugins()[0].members())["mine"]) == first != changed


def test_the_digest_follows_closures_weights_and_code_without_a_file():
    def policy(network, shift):
        return PolicyAgent(lambda obs: network(obs) + shift)

    network = torch.nn.Linear(2, 2)
    before = digest_code(policy(network, 1))
    assert before == digest_code(policy(network, 1)) != digest_code(policy(network, 2))
    network.bias.data += 1
    assert digest_code(policy(network, 1)) != before
    assert digest_code(policy(network, Namespace(shift=1))) != digest_code(policy(network, Namespace(shift=2)))
    simulator = Simulator(toy_world())
    before = digest_code(policy(network, simulator))
    Beam().search(simulator, PROMPTS, 2)
    assert digest_code(policy(network, simulator)) == before

    def cell(text):
        exec(text, scope := {"__name__": "__main__"})
        return digest_code(scope["Mine"]())

    text = "SIZE = {'n': 1}\ndef size(): return SIZE['n'] + 5\nclass Mine:\n  def search(self): return size()"
    assert cell(text) == cell(f"# A note.\nother = 3\n{text}")
    assert len({cell(text), cell(text.replace("1", "2")), cell(text.replace("5", "6"))}) == 3
    assert digest_code(Beam()) is None


def test_an_agent_object_is_evaluated_and_survives_a_pickle():
    shift = 0
    agent = PolicyAgent(lambda obs: obs["length"][:, 0] * 0 + shift)
    config = EvalConfig.parse({"world": "toy", "prompts": PROMPTS, "budget": 8, "agent": agent})
    run = pickle.loads(pickle.dumps(config)).run("run")
    assert run.manifest.config["agent"] == "policy"
    assert all(set(result.actions) == {0} for result in config.run("run").results())
    shift = 1
    with pytest.raises(SotoError, match="code"):
        config.run("run")


def test_an_entry_point_adds_an_agent(tmp_path, monkeypatch):
    Path("my_agents.py").write_text("from soto_agents import Beam\nclass Wide(Beam):\n  ratio: float = 0.5")
    (info := Path("my_agents-1.dist-info")).mkdir()
    (info / "METADATA").write_text("Name: my-agents\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[soto_env.agents]\nwide = my_agents:Wide\ngone = my_agents:Gone\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert make_agent("wide").ratio == 0.5
    with pytest.raises(SotoError, match="Cannot load the entry point"):
        make_agent("gone")


@pytest.mark.parametrize("line", ["plugin: mine.py", "plugins: [mine.py]", "agent: mine.py", "agent: mine:Plain"])
def test_a_yaml_file_imports_nothing(soto, line):
    Path("mine.py").write_text("open('ran', 'w')")
    Path("config.yaml").write_text(line)
    assert soto("search", "a cat", "--world", "toy", "--config", "config.yaml")[0] == 2
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("source", "flags", "message"),
    [
        ("x = 1\ny = z", (), "mine.py failed at line 2: NameError"),
        ("def f(:", (), "SyntaxError"),
        ("raise SystemExit(0)", (), "SystemExit"),
        (PLUGIN + "beam = narrow", ("--agent", "beam"), "same name as a built-in"),
        (PLUGIN, ("--agent", "few-sample"), "Nearest: 'few-samples'"),
        (PLUGIN, ("--agent", "plain", "--set", "settings.sample=1"), "sample"),
        (PLUGIN, ("--agent", "few-samples", "--set", "count=9", "--budget", "4"), "budget of 4"),
        (PLUGIN.replace("count", "top_k"), ("--agent", "few-samples", "--set", "top_k=1"), "settings.top_k"),
        (PLUGIN, ("--plugin", "gone.py"), "gone.py"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_plugins_mistake_is_named(soto, source, flags, message):
    Path("mine.py").write_text(source)
    status, out, err = soto("search", "a cat", "--world", "toy", "--plugin", "mine.py", *flags)
    assert (status, out) == (2, "")
    assert message in err


def test_a_study_and_its_report_take_a_plugin(study, soto, no_plots):
    status, _, err = study("--plugin", "mine.py", base={"world": "short"}, grid={"agent": ["direct", "few-samples"]})
    assert status == 0, err
    plugins._LOADED.clear()
    assert soto("report", "out")[0] == 0
    assert soto("report", "out", "--task", "0", "--plugin", "mine.py")[0] == 0
    assert "few-samples" in Path("out/report.html").read_text()


def test_the_example_agent_runs_on_two_workers_and_is_compared(soto, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    # A batch a prompt, so that both workers have work.
    Path("mine.py").write_text(PLUGIN.replace('"agent": "few-samples"', '"max_rows": 1'))
    common = ("eval", "--prompts", "prompts.txt", "--world", "short", "--budget", "32", "--json")
    common += ("--plugin", "mine.py", "--plugin", str(EXAMPLE))
    for folder, flags in {"workers": ("greedy", "--workers", "2"), "alone": ("greedy",), "direct": ("direct",)}.items():
        status, _, err = soto(*common, "--agent", *flags, "--out", folder)
        assert status == 0, err
    workers, alone = (
        [(line["tokens"], line["spent"]) for line in map(json.loads, Path(f, "results.jsonl").read_text().splitlines())]
        for f in ("workers", "alone")
    )
    assert workers == alone
    assert all(16 < spent <= 32 for _, spent in workers)
    status, out, _ = soto("compare", "direct", "workers", "--json")
    (score,) = (row for row in json.loads(out)["comparisons"] if row["figure"] == "score")
    assert (status, score["prompts"], score["difference"] > 0, score["p"] < 0.05) == (0, len(PROMPTS), True, True)


@pytest.mark.usefixtures("no_plots")
def test_one_command_compares_an_agent_with_ours_and_reports(soto):
    command = (*EVAL, "--world", "toy", "--agent", "few-samples", "--set", "count=4", "--against", "direct", "beam")
    status, out, err = soto(*command)
    assert status == 0, err
    first = json.loads(out)
    scores = {row["baseline"]: row for row in first["comparisons"] if row["figure"] == "score"}
    assert [*scores] == ["direct", "beam"]
    assert all((row["run"], row["value"]) == ("few-samples", pytest.approx(first["score"])) for row in scores.values())
    assert (scores["direct"]["spent"], scores["direct"]["baseline spent"]) == (4, 1)
    assert f"{scores['direct']['difference']:+.3f}" in Path(first["report"]).read_text()

    Path("mine.py").write_text(PLUGIN.replace("seed + turn", "seed + 2 * turn"))
    _, out, err = soto(*command)
    assert (json.loads(out)["out"] != first["out"], err.count("Resuming")) == (True, 2)

    status, _, err = soto(*command, "baem", "--out", "mine")
    assert (status, "Unknown agent 'baem'" in err, Path("mine").exists()) == (2, True, False)
    assert soto(*command, "--out", "mine")[0] == 0
    assert sorted(path.name for path in Path("mine/against").iterdir()) == ["beam", "direct"]


def test_a_mended_agent_takes_over_the_folder_of_its_crash(soto):
    command = (*EVAL, "--world", "toy", "--agent", "few-samples", "--out", "run")
    Path("mine.py").write_text(PLUGIN.replace("seed + turn", "seed / 0"))
    with pytest.raises(ZeroDivisionError):
        soto(*command)
    Path("mine.py").write_text(PLUGIN)
    assert soto(*command)[0] == 0
    assert "Resuming" in soto(*command)[2]
