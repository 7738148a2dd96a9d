"""Run folders: resuming, refusing, and surviving."""

import gc
import os
import resource
import shutil
import signal
import subprocess
import sys
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from faulty_world import PROMPTS, contents, install, wait_for

from soto_agents.cli import main
from soto_agents.run_config import EvalConfig
from soto_env import SotoError, load_world
from soto_env.evaluation.run_folder import Run


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return install(tmp_path, monkeypatch)


@pytest.fixture
def config(settings):
    return EvalConfig.parse(settings)


@pytest.fixture
def expected(config):
    return contents(config.run("run"))


def flags(settings):
    return ["eval", *(text for name, value in settings.items() for text in (f"--{name}", str(value)))]


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def searched(config, folder):
    """Run, and return the number of finished tasks at the start and after each batch."""
    counts = []
    config.run(folder, progress=lambda done, total: counts.append(done))
    return counts


@contextmanager
def stalled(settings, prompt):
    """Yield a real command that is stuck at a prompt."""
    (cue := Path(f"stall at {prompt}")).touch()
    command = [sys.executable, "-c", "import sys, soto_agents.cli as c; sys.exit(c.main())", *flags(settings)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_for(lambda: Path("stalled").exists() or process.poll() is not None)
            assert process.poll() is None, process.stderr.read()
            cue.unlink()
            Path("stalled").unlink()
            yield process
        finally:
            process.kill()


def test_a_second_command_kill_9_and_ctrl_c_lose_nothing(settings, expected, capsys):
    with stalled(settings, "prompt 4") as process:
        (folder,) = Path("runs").iterdir()
        before = files(folder)
        assert main(flags(settings)) == 2
        assert "Another command is writing" in capsys.readouterr().err
        process.send_signal(signal.SIGKILL)
    assert files(folder) == before
    assert contents(Run.open(folder)) == expected[:4]

    with stalled(settings, "prompt 8") as process:
        process.send_signal(signal.SIGINT)
        out, err = process.communicate()
    assert (process.returncode, out) == (130, "")
    assert "4 of 12 tasks are finished" in err
    assert "the same command resumes" in err
    assert "Traceback" not in err
    kept = (folder / "results.jsonl").read_bytes()
    assert kept.count(b"\n") == 8

    assert main(flags(settings)) == 0
    assert contents(Run.open(folder)) == expected
    assert (folder / "results.jsonl").read_bytes().startswith(kept)


def test_a_finished_run_is_left_as_it_is(config, expected):
    before = files("run")
    assert searched(config, "run") == [12]
    assert files("run") == before


@pytest.mark.parametrize("cut", [1, 40])
def test_a_half_written_line_is_redone(config, expected, cut):
    path = Path("run/results.jsonl")
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:8])[:-cut])
    assert Run.open("run").summary().prompts == 7
    assert searched(config, "run") == [7, 8, 10, 12]
    assert contents(Run.open("run")) == expected


def test_a_lost_image_is_redone_and_a_damaged_line_is_named(config, expected):
    Path("run/images/00003.png").write_bytes(b"")
    assert searched(config, "run") == [11, 12]
    assert contents(Run.open("run")) == expected

    path = Path("run/results.jsonl")
    path.write_text(path.read_text().replace("images/00001.png", "../elsewhere.png"))
    with pytest.raises(SotoError, match="line 2 is damaged"):
        config.run("run")


def test_a_full_disk_keeps_what_was_finished(config, expected):
    """The system refuses to let any file grow past a size, in the middle of a line."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    size = len(b"".join(Path("run/results.jsonl").read_bytes().splitlines(keepends=True)[:7])) + 100
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        with pytest.raises(SotoError, match=r"Cannot write to full.*the same command resumes"):
            config.run("full")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(Run.open("full")) == expected[:7]
    assert contents(config.run("full")) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed was 0, and is now 1"),
        ({"budget": 9}, "budget was 8"),
        ({"agent": "direct"}, "agent was 'beam'"),
        ({"verifier": "likelihood"}, "verifier settings"),
        ({"env": {"temperature": 0.5}}, "temperature was"),
        ({"limit": 3}, "limit was None"),
        ({"prompts": tuple(reversed(PROMPTS))}, "digest of the prompts"),
    ],
)
def test_other_settings_are_refused_and_change_nothing(settings, expected, change, message):
    before = files("run")
    with pytest.raises(SotoError, match=message):
        EvalConfig.parse(settings | change).run("run")
    assert files("run") == before


def test_other_weights_or_another_judge_are_refused(config, monkeypatch):
    world = load_world(config.world, "cpu")
    world.detokenizer.network = torch.nn.Linear(2, 2).requires_grad_(False)
    before = files(config.run("run").folder)
    monkeypatch.setattr(world.judge, "label", "a stricter one", raising=False)
    with pytest.raises(SotoError, match="another judge"):
        config.run("run")
    world.detokenizer.network.weight += 1
    with pytest.raises(SotoError, match=r"other weights.*detokenizer"):
        config.run("run")
    assert files("run") == before


def test_moved_prompts_and_named_defaults_resume(settings, expected):
    moved = shutil.copy("prompts.txt", "moved.txt")
    assert searched(EvalConfig.parse(settings | {"prompts": moved, "env": {"prior": "conditional"}}), "run") == [12]


def test_a_folder_of_other_files_is_not_overwritten(config):
    Path("mine/images").mkdir(parents=True)
    with pytest.raises(SotoError, match="is not a run"):
        config.run("mine")
    assert [path.name for path in Path("mine").iterdir()] == ["images"]


def test_a_bad_verifier_is_refused_before_any_model_loads(settings):
    for change in ({"verifier": "clip:modle=x"}, {"extra_verifiers": {"other": "clip:modle=x"}}):
        with pytest.raises(SotoError, match="Nearest: 'model'"):
            EvalConfig.parse(settings | change).plan()
    assert not Path("loads").exists()


def test_finished_tasks_are_not_held_in_memory(settings):
    held = {}

    def measure(done, total):
        if done % 120 == 0:
            gc.collect()
            held[done] = tracemalloc.get_traced_memory()[0]

    prompts = [f"prompt {number}" for number in range(240)]
    Path("world.yaml").write_text("family: faulty\nmax_rows: 160\nenv: {cache_mb: 0}")
    tracemalloc.start()
    try:
        EvalConfig.parse(settings | {"prompts": prompts}).run("run", progress=measure)
    finally:
        tracemalloc.stop()
    assert (held[240] - held[120]) / 120 < 500  # A result alone takes about 2,000 bytes.


@pytest.mark.skipif("SOTO_GENEVAL" not in os.environ, reason="SOTO_GENEVAL does not name GenEval's prompt file")
def test_real_geneval_prompts_run_in_sprites(tmp_path):
    """All 553 are sampled and judged, and twelve are searched."""
    settings = {"prompts": os.environ["SOTO_GENEVAL"], "device": "cpu"}
    everything = EvalConfig.parse(settings | {"agent": "direct", "budget": 1}).run(tmp_path / "all").summary()
    assert [means.judged for means in everything.by_tag.values()] == [80, 99, 80, 94, 100, 100]
    assert 0 < everything.overall < 1
    some = EvalConfig.parse(settings | {"agent": "beam", "budget": 16, "limit": 12}).run(tmp_path / "some").summary()
    assert (some.judged, len(some.by_tag)) == (12, 6)
    assert 1 < some.spent <= 16
