"""The table, the JSON, the intervals and the export."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from soto_agents.cli import main
from soto_env.evaluation.run_folder import Run
from soto_env.evaluation.summary import estimate

SAMPLES = Path(__file__).parents[1] / "prompts" / "samples"


@pytest.fixture
def soto(toy_yaml, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    base = ["eval", "--world", str(toy_yaml), "--budget", "8", "--prompts"]
    return lambda prompts, *args: (main([*base, str(prompts), *args]), *capsys.readouterr())


def test_the_table_and_the_json_agree(soto):
    Path("mine.csv").write_text("prompt,tag\na cat,[b]pets\na dog,[b]pets\na bird,[b]pets\na car,things\na kite,\n")
    status, table, _ = soto("mine.csv")
    summary = json.loads(soto("mine.csv", "--json")[1])
    assert (status, summary["prompts"], summary["judge"]) == (0, 5, "the world's own")
    assert [str(folder) for folder in Path("runs").iterdir()] == [summary["out"]]
    assert list(summary["by_tag"]) == ["[b]pets", "things", "single_object"]  # The world gave the last its record.
    assert summary["overall"] == pytest.approx(sum(means["accuracy"] for means in summary["by_tag"].values()) / 3)
    rows = {line.split("  ")[0]: line for line in table.splitlines()}
    for name, means in [*summary["by_tag"].items(), ("all prompts", summary)]:
        for column in ("score", "accuracy"):
            assert "{:.3f} [{:.3f}, {:.3f}]".format(means[column], *means[f"{column}_interval"]) in rows[name]
    assert f"{summary['overall']:.3f}" in rows["mean of tasks"]


def test_an_interval_is_the_binomial_one():
    mean, interval = estimate([0, 1] * 200)
    assert (mean, interval) == (0.5, pytest.approx((0.5 - 1.96 * 0.025, 0.5 + 1.96 * 0.025), abs=0.006))
    assert estimate([1] * 99, [0]) == (0.5, (0.5, 0.5))
    assert estimate([]) == (None, None)


@given(st.lists(st.integers(0, 1), min_size=1, max_size=30))
def test_an_interval_holds_its_mean(marks):
    mean, (low, high) = estimate(marks)
    assert min(marks) <= low <= mean <= high <= max(marks)


def test_seeds_export_side_by_side_in_genevals_layout(soto):
    lines = (SAMPLES / "prompts.jsonl").read_text("utf-8").splitlines()
    Path("mine.jsonl").write_text("\n".join([lines[0], lines[1], lines[0]]))
    for seed in "010":
        assert soto("mine.jsonl", "--limit", "2", "--seed", seed, "--out", seed, "--export-geneval", "out")[0] == 0
    exported = {path.as_posix(): path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}
    names = ("metadata.jsonl", "samples/0000.png", "samples/0001.png")
    assert sorted(exported) == [f"out/{index}/{name}" for index in ("00000", "00002") for name in names]
    assert json.loads(exported["out/00002/metadata.jsonl"]) == json.loads(lines[0])
    assert exported["out/00002/samples/0001.png"] == Path("1", list(Run.open("1").results())[1].image).read_bytes()

    status, _, err = soto("mine.jsonl", "--agent", "direct", "--export-geneval", "out")
    assert (status, "is from another run" in err) == (2, True)
    assert {path.as_posix(): path.read_bytes() for path in Path("out").rglob("*") if path.is_file()} == exported
