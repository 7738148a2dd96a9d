"""`soto compare`."""

import json
from pathlib import Path

import pytest
from scipy import stats
from toy_world import ToyJudge

from soto_agents.run_config import EvalConfig

PROMPTS = [f"prompt {number}" for number in range(20)]


def evaluate(folder, agent, budget=16, **settings):
    base = {"world": "toy", "prompts": PROMPTS, "agent": agent, "budget": budget}
    return EvalConfig.parse(base | settings).run(folder)


def rows(soto, *args):
    status, out, err = soto("compare", *args, "--json")
    assert status == 0, err
    return {(row["run"], row["figure"]): row for row in json.loads(out)["comparisons"]}


def test_runs_are_paired_by_prompt_whatever_their_order(soto):
    old = evaluate("old", "direct").to_pandas().set_index("prompt")
    new = evaluate("new", "beam", 32, prompts=PROMPTS[:1:-1]).to_pandas().set_index("prompt")
    old, found = old.loc[new.index], rows(soto, "old", "new")
    score, accuracy = found["new", "score"], found["new", "accuracy"]

    expected = stats.ttest_rel(new.score, old.score)
    assert (score["prompts"], score["baseline"]) == (18, "old")
    assert (score["p"], score["difference low"], score["difference high"]) == pytest.approx(
        (expected.pvalue, *expected.confidence_interval())
    )
    won, lost = int((new.correct & ~old.correct).sum()), int((old.correct & ~new.correct).sum())
    assert won > lost
    assert (accuracy["difference"], accuracy["p"]) == pytest.approx(
        ((won - lost) / 18, stats.binomtest(won, won + lost).pvalue)
    )
    assert (score["spent"], score["baseline spent"]) == pytest.approx((new.spent.mean(), 1))

    assert f"{100 * accuracy['difference']:+.1f} (" in soto("compare", "old", "new")[1]
    reverse = rows(soto, "old", "new", "--baseline", "new/")["old", "score"]
    assert (reverse["difference"], reverse["p"]) == pytest.approx((-score["difference"], score["p"]))


def test_a_studys_series_are_compared_at_each_budget_over_their_seeds(study, soto, no_plots):
    grid = {"agent": ["best-of-n", "beam"], "budget": [8, 16], "seed": [0, 1]}
    table = json.loads(study("--json", base={"prompts": PROMPTS[:6]}, grid=grid)[1])["table"]
    found = rows(soto, "out")
    low, high = (found[f"beam, budget {budget}", "score"] for budget in (8, 16))
    assert (low["baseline"], high["baseline"], high["prompts"]) == ("best-of-n, budget 8", "best-of-n, budget 16", 6)
    assert high["difference"] == pytest.approx(table[3]["score"] - table[1]["score"])
    assert min(low["Holm p"], high["Holm p"]) == pytest.approx(min(2 * low["p"], 2 * high["p"], 1))
    assert ("best-of-n, budget 8", "score") in rows(soto, "out", "--baseline", "beam")

    assert soto("report", "out")[0] == 0
    assert f"<td>{high['difference']:+.3f} ({high['difference low']:+.3f} to" in Path("out/report.html").read_text()


def test_figures_of_different_verifiers_or_judges_are_left_out(soto, stand_ins, monkeypatch):
    evaluate("own", "direct")
    evaluate("red", "direct", verifier="aesthetic")
    assert list(rows(soto, "own", "red")) == [("red", "accuracy")]
    assert "'score' is left out" in soto("compare", "own", "red")[2]
    monkeypatch.setattr(ToyJudge, "label", "a stricter one", raising=False)
    evaluate("strict", "direct")
    assert list(rows(soto, "own", "strict")) == [("strict", "score")]
    assert "no figure can be compared" in soto("compare", "red", "strict")[2]


def test_mistakes_are_named(soto):
    evaluate("one", "direct")
    evaluate("other", "direct", prompts=["a cat"])
    for args, message in [
        ([], "nothing to compare"),
        (["one"], "nothing to compare"),
        (["one", "nowhere"], "nowhere is not a folder"),
        (["one", "other"], "no prompt in common"),
        (["one", "other", "--baseline", "on"], "Nearest: 'one'"),
    ]:
        status, out, err = soto("compare", *args)
        assert (status, out) == (2, "")
        assert message in err
