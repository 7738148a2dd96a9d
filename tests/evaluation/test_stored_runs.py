"""Runs and studies in every format that was ever written."""

import csv
import json
import shutil
from pathlib import Path

import pytest

from soto_agents.run_config import EvalConfig
from soto_env import SotoError
from soto_env.evaluation.export import export_geneval
from soto_env.evaluation.run_folder import Run
from soto_env.evaluation.study_folder import study_runs, to_pandas
from soto_env.reporting.series import foresight_curves, scaling_curves
from soto_env.reporting.tables import curve_records

SAMPLES = Path(__file__).parent / "samples"


@pytest.mark.parametrize(("version", "samples"), [(1, 1), (2, 2)])
def test_a_stored_run_opens_whole(version, samples, tmp_path):
    run = Run.open(SAMPLES / f"run-v{version}")
    results = list(run.results())
    assert (run.manifest.format_version, run.samples, len(run.to_pandas())) == (version, samples, run.manifest.tasks)
    assert [(result.prompt, result.tag) for result in results[::samples]] == [
        ("a photo of a red car", "colors"),
        ("a photo of two dogs, asleep", "counting"),
    ]
    assert results[-1].task.record.exclude[0].count == 3
    assert run.summary().score == pytest.approx(json.loads((run.folder / "summary.json").read_text())["score"])
    for result in results:
        assert (result.tokens, result.score) in [(node.tokens, node.score) for node in run.answer(result).trace]
        assert bool(result.feedback) == (result.lenient is not None) == (version == 2)
    assert EvalConfig.parse(run.manifest.config).budget == 8
    export_geneval(run, tmp_path)
    assert [path.read_bytes()[:4] for path in tmp_path.rglob("*.png")] == [b"\x89PNG"] * len(results)


def test_a_study_of_version_1_gives_the_figures_that_it_gave_then(soto, no_plots):
    folder = SAMPLES / "study-v1"
    runs = study_runs(folder)
    for name, curves in (("table", scaling_curves(runs)), ("prefixes", foresight_curves(runs))):
        with (folder / f"{name}.csv").open(encoding="utf-8-sig") as file:
            for then, now in zip(csv.DictReader(file), curve_records(curves), strict=True):
                now["by likelihood"] = now.get("by likelihood under its own sampler")
                means = [column for column in then if not column.endswith((" low", " high"))]
                assert [now[column] for column in means] == pytest.approx([float(then[column]) for column in means])
    assert len(to_pandas(folder)) == 4
    assert soto("compare", str(folder))[0] == 0
    assert soto("report", str(folder), "--task", "1", "--out", "report.html")[0] == 0
    assert "no longer decodes" not in Path("report.html").read_text()


def test_an_earlier_format_is_not_continued_and_a_later_one_is_named(toy_yaml, tmp_path):
    folder = shutil.copytree(SAMPLES / "run-v1", tmp_path / "run")
    with pytest.raises(SotoError, match="a run of an earlier release"):
        EvalConfig.parse({"world": str(toy_yaml), "prompts": ["a cat"]}).run(folder)
    (folder / "run.json").write_text('{"format_version": 3}')
    with pytest.raises(SotoError, match="format version 3"):
        Run.open(folder)
