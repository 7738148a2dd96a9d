"""Local workers."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from faulty_world import contents, install, wait_for

from soto_agents.cli import main
from soto_agents.run_config import EvalConfig
from soto_env import SotoError, plugins
from soto_env.evaluation import local_pool
from soto_env.evaluation.run_folder import Run
from soto_env.evaluation.study_folder import study_runs


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return install(tmp_path, monkeypatch)


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_workers_need_no_ray_and_redo_a_killed_workers_tasks(settings, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "ray", None)
    config, others = EvalConfig.parse(settings), set(psutil.Process().children())
    expected = contents(config.run("alone"))
    Path("loads").unlink()
    Path("die at prompt 5").touch()
    assert contents(config.run("run", workers=2)) == expected
    assert capsys.readouterr().err.count("A worker died") == 1
    loads = Path("loads").read_text().split()
    assert 2 <= len(loads) == len(set(loads)) <= 3
    assert set(psutil.Process().children()) <= others


def test_a_study_keeps_its_workers_and_takes_a_plugins_agent_to_them(settings, monkeypatch, capsys, no_plots):
    monkeypatch.setattr(plugins, "_LOADED", {})
    plugin = ["--plugin", str(Path(__file__).parents[2] / "examples" / "write_an_agent.py")]
    grid = {"agent": ["best-of-n", "greedy"], "seed": [0, 1]}
    Path("study.yaml").write_text(yaml.safe_dump({"base": settings | {"limit": 4}, "grid": grid}))
    assert main(["study", "study.yaml", *plugin, "--set", "budget=12", "--workers", "2", "--out", "shared"]) == 0
    assert 1 <= len(Path("loads").read_text().split()) <= 2
    assert main(["study", "study.yaml", *plugin, "--set", "budget=12", "--out", "alone"]) == 0
    shared, alone = ([contents(run.run) for run in study_runs(Path(name))] for name in ("shared", "alone"))
    assert shared == alone
    assert (main(["compare", "shared"]), main(["report", "shared", "--task", str(alone[0][0][0]["index"])])) == (0, 0)
    assert "greedy, budget 12  best-of-n, budget 12" in capsys.readouterr().out


def test_a_workers_refusal_reaches_the_caller(settings):
    with pytest.raises(SotoError, match=r"^This world cannot draw 'dragon'\.$"):
        EvalConfig.parse(settings | {"prompts": ["a dragon"]}).run("run", workers=8)
    with pytest.raises(SotoError, match="from 1 to"):
        EvalConfig.parse(settings).run("run", workers=0)
    assert not Path("run").exists()


@pytest.mark.parametrize("ending", [signal.SIGKILL, signal.SIGINT])
def test_no_worker_outlives_its_script(settings, ending):
    """The script has no main guard. Ctrl-C goes to its whole process group, as it does in a terminal."""
    code = f"from soto_agents.run_config import EvalConfig\nEvalConfig.parse({settings!r}).run('run', workers=1)"
    Path("script.py").write_text(code)
    Path("stall at prompt 4").touch()
    command = [sys.executable, "script.py"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True) as script:
        try:
            wait_for(lambda: Path("stalled").exists() or script.poll() is not None)
            (worker,) = psutil.Process(script.pid).children(recursive=True)
            (os.kill if ending == signal.SIGKILL else os.killpg)(script.pid, ending)
            assert "worker.py" not in script.communicate(timeout=60)[1]
            wait_for(lambda: not is_running(worker))
        finally:
            script.kill()
    assert Run.open("run").summary().prompts == 4


def test_workers_take_the_visible_gpus_in_turn_and_share_the_cores(monkeypatch):
    monkeypatch.setattr(local_pool, "LocalWorker", dict)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,3")
    started = list(map(local_pool.local_pool(None, 3)._start_worker, range(3)))
    assert [(env["CUDA_VISIBLE_DEVICES"], env["OMP_NUM_THREADS"]) for env in started] == [(gpu, "2") for gpu in "535"]
    assert "CUDA_VISIBLE_DEVICES" not in local_pool.local_pool("cuda:1", 3)._start_worker(0)
