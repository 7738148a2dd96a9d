import csv
import gc
import json
import weakref
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from toy_world import toy_world

from soto_agents.run_config import EvalConfig
from soto_agents.studies.config import StudyConfig
from soto_env.evaluation.measurements import rank_correlation, share_of_gain
from soto_env.evaluation.runner import Evaluator
from soto_env.evaluation.study_folder import study_runs
from soto_env.settings import shipped_configs

GRID = {"agent": ["best-of-n", "beam"], "budget": [1, 16], "seed": [0, 1]}


def read_csv(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def snapshot():
    return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file() and path.name != ".lock"}


def test_a_study_averages_the_runs_of_its_grid_and_plots_them(study):
    status, out, _ = study("--json", grid=GRID)
    table = json.loads(out)["table"]
    assert status == 0
    assert [(row["agent"], row["budget"], row["seeds"], row["prompts"]) for row in table] == [
        (agent, budget, 2, 3) for agent in GRID["agent"] for budget in GRID["budget"]
    ]
    prompts = ("a red car", "a blue dog", "two cats")
    alone = [EvalConfig(world="toy", prompts=prompts, budget=16, seed=s).run(f"alone{s}").summary() for s in (0, 1)]
    for name in ("score", "accuracy", "spent"):
        assert table[3][name] == pytest.approx(fmean(getattr(summary, name) for summary in alone))
    assert table[3]["score low"] < table[3]["score"] < table[3]["score high"]
    assert [float(row["score"]) for row in read_csv("out/table.csv")] == [row["score"] for row in table]
    assert len(read_csv("out/tasks.csv")) == 8 * 3
    assert f"{table[3]['score']:.3f}" in Path("out/table.md").read_text().splitlines()[-1]
    assert {path.name: Image.open(path).width for path in Path("out/plots").iterdir()} == {
        "accuracy.png": 1200,
        "score.png": 1200,
    }


def test_a_stopped_or_grown_study_does_only_what_is_missing(study, monkeypatch, no_plots):
    searched, search = [], Evaluator.run

    def spy(self, batch):
        searched.append((self.agent.name, self.budget, batch.seed))
        if len(searched) == 3:
            raise KeyboardInterrupt
        return search(self, batch)

    monkeypatch.setattr(Evaluator, "run", spy)
    grid = {"agent": ["beam"], "budget": [1, 16], "seed": [0, 1]}
    assert study(grid=grid)[0] == 130
    assert study(grid=grid)[0] == 0
    assert searched[2:] == [("beam", 16, 0), ("beam", 16, 0), ("beam", 16, 1)]
    assert study(grid=grid | {"budget": [4, 1, 16]})[0] == 0
    assert searched[5:] == [("beam", 4, 0), ("beam", 4, 1)]
    assert [row["budget"] for row in read_csv("out/table.csv")] == ["1.0", "4.0", "16.0"]


def test_one_world_is_in_memory_at_a_time(study, monkeypatch, no_plots):
    Path("other.yaml").write_text(Path("toy/world.yaml").read_text())
    seen, alive, search = [], [], Evaluator.run

    def spy(self, batch):
        gc.collect()
        seen.append(weakref.ref(self.simulator.world))
        alive.append(len({id(world()) for world in seen if world()}))
        return search(self, batch)

    monkeypatch.setattr(Evaluator, "run", spy)
    assert study(grid={"seed": [0, 1], "world": ["toy", "other.yaml"]})[0] == 0
    assert alive == [1, 1, 1, 1]


def test_other_settings_and_other_folders_are_refused_and_nothing_changes(study, no_plots):
    assert study(grid={"seed": [1]})[0] == 0
    before = snapshot()
    for changes, message in [
        ({"base": {"settings": {"width": 1}}}, "different settings"),
        ({"title": "Another"}, "holds the study 'mine'"),
    ]:
        status, _, err = study(grid={"seed": [0, 1]}, **changes)
        assert (status, snapshot()) == (2, before)
        assert message in err
    Path("out/study.json").unlink()
    assert "neither empty nor a study" in study()[2]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"grids": {}}, "Nearest: 'grid'"),
        ({"grid": {"agent": ["beam", "bean"]}}, "Unknown agent 'bean'"),
        ({"grid": {"budgets": [1, 2]}}, "Nearest: 'budget'"),
        ({"grid": {"budget": [4, 0]}}, "The budget must be from 1"),
        ({"grid": {"agent": []}}, "must be a list of values"),
        ({"grid": {"agent": "beam"}}, "must be a list of values"),
        ({"grid": {"seed": {"one": {"seed": 1}}}}, "must be a list of numbers"),
        ({"grid": {"env.prior": ["none"]}}, "Bad prior"),
        ({"grid": {"verifier": ["clap"]}}, "Unknown verifier"),
        ({"grid": {"seed": list(range(101)), "budget": list(range(1, 101))}}, "10,100 runs"),
        ({"prefix_lengths": [1]}, "needs independent samples"),
        ({"references": {}}, "In 'references': The setting 'prompts' is missing"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(study, settings, message):
    status, out, err = study(**settings)
    assert (status, out, Path("out").exists()) == (2, "", False)
    assert message in err


def test_a_dry_run_lists_the_runs_and_writes_nothing(study):
    status, out, _ = study("--dry-run", "--limit", "2", grid=GRID)
    assert (status, Path("out").exists()) == (0, False)
    assert out.splitlines()[-2:] == [
        "beam, budget 16, seed 1: 2 prompts",
        "8 runs, whose searches spend at most 136 plain samples.",
    ]


def test_set_reaches_every_run_but_cannot_make_a_label_untrue(study):
    grid = {"agent": ["best-of-n", "beam"], "sampler": {"cold": {"env": {"temperature": 0.5}}, "plain": None}}
    out = study("--dry-run", "--set", "samples=2", "budget=4", "env.top_k=3", grid=grid)[1]
    assert "4 runs, whose searches spend at most 96 " in out
    for setting, axis in [("agent=direct", "agent"), ("env.temperature=2", "sampler")]:
        status, _, err = study("--set", setting, grid=grid)
        assert (status, f"The axis '{axis}' varies" in err) == (2, True)


def test_variants_beat_lists_which_beat_the_base_which_beats_a_config_file():
    variants = {"plain": None, "own": {"budget": [2, 3], "env": {"top_k": 7}}}
    base = {"prompts": "p.txt", "config": "paper-beam", "settings": {"width": 2}, "env": {"top_k": 1}}
    config = StudyConfig(title="t", base=base, grid={"kind": variants, "env.top_k": [5], "budget": [8, 9]})
    configs = [cell.config for cell in config.cells({})]
    assert [(c.budget, c.env["top_k"]) for c in configs] == [(8, 5), (9, 5), (2, 7), (3, 7)]
    assert all((c.settings, c.env["branch_at"]) == ({"width": 2, "children": 10}, "last") for c in configs)


def test_prompts_and_labels_stay_text(study):
    prompts = ["=1+1", "@SUM(A1)", "-2", "007", 'say "hi",\nthen é']
    labels = ["../../$\\up$ | <b>", "..-..-up-b", "_猫"]
    assert study(base={"prompts": prompts}, grid={"=kind": dict.fromkeys(labels)})[0] == 0
    rows = read_csv("out/tasks.csv")
    assert [row["prompt"] for row in rows[:5]] == ["'=1+1", "'@SUM(A1)", "'-2", "'007", prompts[4]]
    assert [row["'=kind"] for row in rows[::5]] == [f"'{label}" for label in labels]
    assert r"| ../../\$\\up\$ \| \<b\> |" in Path("out/table.md").read_text()
    assert len(list(Path("out/runs").iterdir())) == 3
    assert sorted(path.name for path in Path().iterdir()) == ["mine.yaml", "out", "toy"]


def test_each_verifier_wins_by_its_own_score(study, stand_ins):
    base = {"budget": 32, "extra_verifiers": {"red": "aesthetic"}}
    grid = {"verifier": [None, "aesthetic", "likelihood"]}
    own, red, likely = json.loads(study("--json", base=base, grid=grid, score_likelihood=True)[1])["table"]
    assert red["by red"] == pytest.approx(red["score"])
    assert likely["by likelihood"] == pytest.approx(likely["score"])
    assert red["by red"] > max(own["by red"], likely["by red"])
    assert likely["by likelihood"] > max(own["by likelihood"], red["by likelihood"])
    # Scores on different scales share no plot.
    assert sorted(path.stem for path in Path("out/plots").iterdir()) == ["accuracy", "cross-scores", "other-scores"]


def test_likelihoods_are_taken_under_one_sampler(study, no_plots):
    variants = {"plain": {}, "cold": {"env.temperature": 0.3, "env.top_k": 2}, "uniform": {"env.prior": "uniform"}}
    assert study(base={"agent": "direct"}, grid={"sampler": variants}, score_likelihood=True)[0] == 0
    prior, expected = toy_world().prior, []
    for result in (result for run in study_runs(Path("out")) for result in run.results):
        cache, logprobs = prior.start([result.prompt], 1), []
        for token in result.tokens:
            logprobs.append(prior.logits(cache).log_softmax(-1)[0, token].item())
            cache = prior.extend(cache, torch.tensor([token])) if len(logprobs) < len(result.tokens) else None
        expected.append(fmean(logprobs))
    assert [float(row["by likelihood"]) for row in read_csv("out/tasks.csv")] == pytest.approx(expected, abs=1e-5)


def test_longer_prefixes_predict_better_and_whole_sequences_perfectly(study):
    base = {"agent": "best-of-n", "budget": 48}
    rows = json.loads(study("--json", base=base, prefix_lengths=[8, 1, 4])[1])["prefixes"]
    assert [row["length"] for row in rows] == [1, 4, 8]
    assert rows[0]["rank correlation"] < rows[1]["rank correlation"] < 0.95
    assert (rows[2]["rank correlation"], rows[2]["share of the gain"]) == pytest.approx((1, 1))
    assert Path("out/plots/prefixes.png").is_file()
    assert "the samples have 8 tokens" in study(base=base, prefix_lengths=[9])[2]


def test_the_prediction_measures_by_hand():
    final = np.array([0.0, 1, 2, 5])
    assert rank_correlation(np.array([1.0, 3, 2, 4]), final) == pytest.approx(0.8)
    assert rank_correlation(np.array([0.0, 0, 1, 1]), final) == pytest.approx(4 / 20**0.5)
    assert share_of_gain(np.array([0.0, 0, 1, 1]), final) == pytest.approx(0.5)
    assert (rank_correlation(np.ones(4), final), share_of_gain(np.ones(4), final)) == (0, 0)


@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), max_size=12))
def test_the_prediction_measures_ignore_the_scale_of_early_scores(pairs):
    early, final = np.array([(0, 0), (1, 1), *pairs], float).T
    for measure in (rank_correlation, share_of_gain):
        assert measure(np.exp(early), final) == pytest.approx(measure(early, final))
        assert measure(early, final) <= 1 + 1e-9


def test_a_study_can_draw_its_own_references(study, stand_ins, no_plots):
    references = {"world": "toy", "agent": "direct", "seed": 9, "prompts": ["a kite", "a bus"]}
    settings = {"base": {"verifier": "dino"}, "references": references, "grid": {"budget": [1, 64]}}
    plain, searched = json.loads(study("--json", **settings)[1])["table"]
    assert searched["score"] > plain["score"] / 2
    assert [(result.prompt, result.reference) for result in study_runs(Path("out"))[0].results] == [
        (prompt, Path(f"out/references/images/0000{index}.png").resolve())
        for index, prompt in enumerate(references["prompts"])
    ]
    assert json.loads(study("--json", **settings)[1])["table"] == [plain, searched]


@pytest.mark.parametrize("name", sorted(shipped_configs("studies")))
def test_shipped_studies_have_sound_settings_and_three_seeds(name):
    cells = StudyConfig.load(name).cells({"prompts": ["a photo of a cat"]})
    assert {cell.config.seed for cell in cells} == {0, 1, 2}
    for cell in {json.dumps(cell.labels): cell for cell in cells}.values():
        assert cell.config.world.startswith("sprites") == name.startswith("sprites")
        cell.config.build()


@pytest.mark.filterwarnings("error")
def test_runs_that_cost_almost_nothing_are_still_plotted(study):
    status, out, _ = study("--json", base={"agent": "direct", "verifier": "likelihood"}, grid={"budget": [1, 2]})
    assert (status, [row["spent"] < 0.1 for row in json.loads(out)["table"]]) == (0, [True, True])
    assert Path("out/plots/score.png").is_file()
