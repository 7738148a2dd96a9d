import subprocess
import sys

import pytest

CAPPED = """
import resource, sys
import gymnasium as gym
from PIL import Image
import soto_env
from soto_agents.cli import main

soto_env.Simulator(device="cpu").costs
Image.new("1", (9000, 9000)).save("huge.png")
for name in ("huge.yaml", "huge.txt"):
    with open(name, "wb") as file:
        file.truncate(2**33)
open("deep.yaml", "w").write("a: " + "[" * 100_000)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**29, used + 2**29))

for keywords in ({"num_envs": 10**9}, {"num_candidates": 10**9}, {"num_envs": 2**16, "num_candidates": 2**16},
                 {"id": "SoTo/Search-v0", "num_envs": 4096, "frontier_size": 4096},
                 {"id": "SoTo/Search-v0", "num_envs": 128, "frontier_size": 4096}):
    try:
        gym.make_vec(**{"id": "SoTo/Tokens-v0", "device": "cpu"} | keywords)
    except soto_env.SotoError as error:
        print(error, file=sys.stderr)
for flags in (["--config", "huge.yaml"], ["--config", "deep.yaml"], ["--reference", "huge.png"], ["--budget", "1e9"]):
    assert main(["search", "a cat", "--device", "cpu", *flags]) == 2
assert main(["search", "a cat " * 10**6, "--device", "cpu"]) == 2
assert main(["eval", "--prompts", "huge.txt", "--device", "cpu"]) == 2
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_input_past_a_limit_is_refused_within_half_a_gigabyte(tmp_path):
    run = subprocess.run([sys.executable, "-c", CAPPED], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    causes = ["num_envs", "num_candidates", "65,536 rows need", "frontier_size", "128 rows need"]
    causes += ["bytes", "nested", "pixels", "budget", "characters", "huge.txt"]
    for cause, line in zip(causes, run.stderr.splitlines(), strict=True):
        assert cause in line
