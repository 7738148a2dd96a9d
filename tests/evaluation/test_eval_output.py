"""The table, the JSON, the intervals and the export."""

import json
import re
from pathlib import Path

import pytest
from toy_world import ToyJudge, ToyWorld

from soto_agents.cli import main
from soto_env.evaluation.run_folder import Run
from soto_env.evaluation.study_folder import to_pandas
from soto_env.evaluation.summary import summarize
from soto_env.protocols import Verdict

SAMPLES = Path(__file__).parents[1] / "prompts" / "samples"


@pytest.fixture
def soto(toy_yaml, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    base = ["eval", "--world", str(toy_yaml), "--budget", "8", "--prompts"]
    return lambda prompts, *args: (main([*base, str(prompts), *args]), *capsys.readouterr())


def files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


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
            interval = means[f"{column}_interval"]
            assert (interval is None) == (column == "score" and means["prompts"] == 1)
            assert f"{means[column]:.3f}" + (" [{:.3f}, {:.3f}]".format(*interval) if interval else " ") in rows[name]
    assert f"{summary['overall']:.3f}" in rows["mean of tasks"]


def test_repeated_prompts_get_new_images_but_no_narrower_interval(soto):
    Path("mine.txt").write_text("a cat\na dog\nA  cat.\na cat\n")
    Path("once.txt").write_text("a cat\na dog\n")
    for name in ("mine", "once"):
        assert soto(f"{name}.txt", "--agent", "best-of-n", "--out", name)[0] == 0
    assert soto("mine.txt", "--agent", "best-of-n", "--out", "part", "--limit", "2")[0] == 0
    mine, once, part = (list(Run.open(name).results()) for name in ("mine", "once", "part"))
    drawn = [{(node.seed, node.tokens) for node in Run.open("mine").answer(mine[i]).trace} for i in (0, 2, 3)]
    assert len(set.union(*drawn)) == sum(map(len, drawn))
    assert [result.tokens for result in once] == [result.tokens for result in mine[:2]]
    assert all(result.tokens == mine[result.index].tokens for result in part)

    low, high = summarize(r.model_copy(update={"correct": True}) for r in mine).accuracy_interval
    assert (low < 0.35, high) == (True, 1)  # Wilson's interval starts at 0.34 for 2 of 2, and at 0.51 for 4 of 4.


def test_a_lenient_verdict_and_a_grade_are_further_figures(soto, monkeypatch):
    def judge(self, images, tasks):
        return [Verdict(task.prompt == "a cat", lenient=task.prompt != "a car", score=0.25) for task in tasks]

    monkeypatch.setattr(ToyJudge, "judge", judge)
    Path("mine.csv").write_text("prompt,tag\na cat,pets\na dog,pets\na bird,pets\na car,things\n")
    summary = json.loads(soto("mine.csv", "--json")[1])
    names = ("accuracy", "lenient_accuracy", "overall", "lenient_overall", "judge_score")
    assert [summary[name] for name in names] == pytest.approx([1 / 4, 3 / 4, 1 / 6, 1 / 2, 0.25])
    assert re.search("accuracy +lenient accuracy +judge score +score", soto("mine.csv")[1])


def test_a_task_with_questions_goes_to_their_judge(soto, monkeypatch):
    class Grader:
        label = "a grader"

        def judge(self, images, tasks):
            return [Verdict(False, score=len(task.questions) / 10) for task in tasks]

    monkeypatch.setattr(ToyWorld, "prepare", lambda self, task: task)
    monkeypatch.setattr(ToyWorld, "question_judge", Grader())
    Path("mine.jsonl").write_text('{"prompt": "a cat", "vqa_list": [["Is it a cat?", "Yes"]]}\n{"prompt": "a dog"}')
    summary = json.loads(soto("mine.jsonl", "--out", "run", "--json")[1])
    assert [summary[key] for key in ("prompts", "judged", "judge_score", "judge")] == [2, 1, 0.1, "a grader"]
    assert next(Run.open("run").results()).task.questions[0].text == "Is it a cat?"


def test_four_samples_are_the_runs_of_four_seeds_in_one(soto):
    Path("mine.txt").write_text("a cat\na dog\n")
    summary = json.loads(soto("mine.txt", "--samples", "4", "--out", "all", "--export-geneval", "at-once", "--json")[1])
    assert (summary["prompts"], summary["images"], summary["judged"]) == (2, 8, 8)
    for seed in "0123":
        assert soto("mine.txt", "--seed", seed, "--export-geneval", "by-seed")[0] == 0
    assert files("at-once") == files("by-seed")
    assert len(set(files("at-once").values())) == 2 + 8

    assert soto("mine.txt", "--samples", "4", "--seed", "1", "--export-geneval", "at-once")[0] == 0
    assert len(set(files("at-once").values())) == 2 + 16

    before = files("all/images")
    Path("all/images/00001-2.png").unlink()
    assert "7 of 8" in soto("mine.txt", "--samples", "4", "--out", "all")[2]
    assert files("all/images") == before


def test_results_go_into_pandas(soto):
    Path("mine.txt").write_text("a cat\na dog\n")
    for agent in ("direct", "beam"):
        assert soto("mine.txt", "--samples", "2", "--agent", agent, "--out", f"both/{agent}")[0] == 0
    run = Run.open("both/beam")
    frame = run.to_pandas()
    assert frame[["index", "sample"]].to_numpy().tolist() == [[0, 0], [0, 1], [1, 0], [1, 1]]
    assert (frame.correct.mean(), frame.score.mean()) == pytest.approx((run.summary().accuracy, run.summary().score))
    assert all(Path(image).is_file() for image in frame.image)
    assert to_pandas("both").groupby("agent").score.mean()["beam"] == pytest.approx(run.summary().score)


@pytest.mark.parametrize(
    ("folder", "message"),
    [
        ("mine.txt", "Cannot export to mine.txt: Not a directory"),
        ("mine.txt/below", "Not a directory"),
        ("broken-link", "Cannot export"),
        ("x" * 300, "name too long"),
        ("taken", "is from another run"),
        ("blocked", "a file stands in the place"),
    ],
)
def test_a_bad_export_is_refused_before_the_run(soto, folder, message):
    Path("mine.txt").write_text("a cat")
    Path("broken-link").symlink_to("nowhere")
    for path in map(Path, ("taken/00000/samples/0000.png", "blocked/00000")):
        path.parent.mkdir(parents=True)
        path.touch()
    status, _, err = soto("mine.txt", "--export-geneval", folder)
    assert (status, Path("runs").exists()) == (2, False)
    assert message in err


def test_prompts_without_records_are_refused_before_the_run(soto, monkeypatch):
    monkeypatch.setattr(ToyWorld, "prepare", lambda self, task: task)
    Path("mine.txt").write_text("a cat")
    status, _, err = soto("mine.txt", "--export-geneval", "out")
    assert (status, Path("runs").exists(), "'a cat' has none" in err) == (2, False, True)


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
