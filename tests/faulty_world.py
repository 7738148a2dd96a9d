"""The toy world as an installed plug-in, which other processes can load, and which stalls or dies on cue.

A cue is a file beside the world's YAML file, and does not change the run's settings.
"""

import os
import signal
import time
from contextlib import suppress
from pathlib import Path

from toy_world import ToyJudge, ToyWorld

PROMPTS = [f"prompt {number}" for number in range(12)]
BUDGET, BATCH = 8, 2


def install(folder, monkeypatch):
    """Write the plug-in, its world and its prompts, and return the settings of a run."""
    info = folder / "faulty-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: faulty\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[soto_env.worlds]\nfaulty = faulty_world:FaultyWorld\n")
    (folder / "world.yaml").write_text(f"family: faulty\nquality: {{steps: 2}}\nmax_rows: {BUDGET * BATCH}\n")
    (folder / "prompts.txt").write_text("\n".join(PROMPTS))
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("PYTHONPATH", f"{folder}{os.pathsep}{Path(__file__).parent}", prepend=os.pathsep)
    return {"world": str(folder), "prompts": str(folder / "prompts.txt"), "budget": BUDGET, "device": "cpu"}


def contents(run):
    """Everything that a run holds, less its timings."""
    return [
        (result.model_dump(exclude={"seconds"}), (run.folder / result.image).read_bytes(), run.answer(result).trace)
        for result in run.results()
    ]


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


class FaultyWorld(ToyWorld):
    def load_detokenizer(self):
        with (self.config.folder / "loads").open("a") as log:
            print(os.getpid(), file=log)
        return super().load_detokenizer()

    def load_judge(self):
        return FaultyJudge(self.config.folder)


class FaultyJudge(ToyJudge):
    def __init__(self, folder):
        self.folder = folder

    def judge(self, images, tasks):
        for task in tasks:
            with suppress(FileNotFoundError):
                (self.folder / f"die at {task.prompt}").unlink()
                os.kill(os.getpid(), signal.SIGKILL)
            if (self.folder / f"stall at {task.prompt}").exists():
                self._stall()
        if (cue := self.folder / "stall on node").exists():
            import ray

            if ray.get_runtime_context().get_node_id() == cue.read_text():
                self._stall()
            wait_for((self.folder / "stalled").exists)
        return super().judge(images, tasks)

    def _stall(self):
        (self.folder / "stalled").touch()
        wait_for(lambda: False)
