import json
from pathlib import Path

import pytest
from PIL import Image

from soto_agents.cli import main


@pytest.fixture
def soto(toy_yaml, tmp_path, monkeypatch, capsys):
    """Run a command in the toy world, from an empty folder, and return its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    return lambda command, *args: (main([command, "--world", str(toy_yaml), *args]), *capsys.readouterr())


@pytest.mark.parametrize("agent", ["direct", "best-of-n", "beam", "lookahead"])
def test_search_writes_both_pictures(soto, agent):
    status, out, err = soto("search", "a red car", "--agent", agent, "--budget", "20", "--out", "here", "--json")
    result = json.loads(out)
    assert (status, result["prompt"], len(result["tokens"])) == (0, "a red car", 8)
    assert 1 <= result["spent"] <= 20
    assert Image.open(result["image"]).size == (896, 224)  # The toy world's 8 x 2, enlarged.
    assert Image.open("here/search.png").width > 400
    assert "100%" in err


def test_search_keeps_earlier_results_and_keeps_prompts_out_of_paths(soto):
    for _ in range(2):
        assert soto("search", "../A [red] car", "--budget", "2")[0] == 0
    assert sorted(str(path.parent) for path in Path().rglob("best.png")) == [
        "runs/search-a-red-car",
        "runs/search-a-red-car-2",
    ]


def test_flags_override_the_config(soto):
    Path("mine.yaml").write_text("agent: direct\nseed: 5\nenv: {schedule: [3]}")
    result = json.loads(
        soto("search", "a cat", "--config", "mine.yaml", "--seed", "6", "--prior", "uniform", "--json")[1]
    )
    assert (result["seed"], len(result["tokens"]), result["settings"]["prior"]) == (6, 3, "uniform")


def test_eval_writes_a_line_and_an_image_a_task_and_overwrites_nothing(soto):
    Path("prompts.txt").write_bytes("\ufeffa red car\r\n\r\ntwo cats\r\na kite\r\n".encode())
    args = ("eval", "--prompts", "prompts.txt", "--budget", "8", "--out", "run", "--json")
    status, out, _ = soto(*args)
    summary, written = json.loads(out), Path("run/results.jsonl").read_text()
    lines = [json.loads(line) for line in written.splitlines()]
    assert (status, summary["prompts"]) == (0, 3)
    assert [line["prompt"] for line in lines] == ["a red car", "two cats", "a kite"]
    assert [line["correct"] for line in lines] == [line["score"] > 0.8 for line in lines]
    for mean, column in (("score", "score"), ("accuracy", "correct"), ("spent", "spent")):
        assert summary[mean] == pytest.approx(sum(line[column] for line in lines) / 3)
    assert all(Path("run", line["image"]).is_file() for line in lines)
    assert json.loads(Path("run/run.json").read_text())["config"]["budget"] == 8
    assert json.loads(soto("search", "two cats", "--budget", "8", "--json")[1])["tokens"] == lines[1]["tokens"]

    status, _, err = soto(*args, "--seed", "1")
    assert (status, Path("run/results.jsonl").read_text()) == (2, written)
    assert "seed was 0, and is now 1" in err


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["search", "a dragon"], "cannot draw 'dragon'"),
        (["search", ""], "not empty"),
        (["search", "a cat", "--agent", "bean"], "Nearest: 'beam'"),
        (["search", "a cat", "--verifier", "clipp"], "Nearest: 'clip'"),
        (["search", "a cat", "--budget", "0"], "budget must be"),
        (["search", "a cat", "--seed", "-1"], "Bad seed -1"),
        (["search", "a cat", "--config", "paper-bean"], "Nearest: 'paper-beam'"),
        (["search", "a cat", "--reference", "gone.png"], "gone.png does not exist"),
        (["search", "a cat", "--out", "bad.jsonl"], "bad.jsonl"),
        (["eval", "--prompts", "gone.txt"], "Cannot read gone.txt"),
        (["eval", "--prompts", "bad.jsonl"], "bad.jsonl, line 2"),
        (["eval", "--prompts", "bad.txt"], "cannot draw 'dragon'"),
        (["eval", "--prompts", "bad.txt", "--limit", "0"], "--limit must be"),
    ],
)
def test_a_mistake_exits_2_with_one_line_and_writes_nothing(soto, args, message):
    Path("bad.jsonl").write_text('{"prompt": "a cat"}\n{"prompt": ')
    Path("bad.txt").write_text("a cat\na dragon")
    status, out, err = soto(*args)
    assert (status, out, err.count("\n")) == (2, "", 1)
    assert message in err
    assert not Path("runs").exists()
