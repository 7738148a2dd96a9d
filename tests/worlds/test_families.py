"""Every command on a tiny copy of every world family. A new family fails here until `COPIES` has one for it."""

import json
from contextlib import nullcontext
from importlib.util import find_spec

import pytest
import tiny_diffusion
import tiny_releases
import torch
import yaml
from tiny_worlds import GOLDEN

from soto_agents.recordings import read_recordings
from soto_env.worlds.registry import FAMILIES, read_world_config

PROMPTS = ["a photo of a red car", "a photo of two dogs"]
SMALL = {
    "quality": {"steps": 1},
    "judge": None,
    "verifier": {"name": "image-reward", "model": str(GOLDEN / "imagereward-tiny")},
}


def world_file(folder, **values):
    folder.mkdir(exist_ok=True)
    (folder / "world.yaml").write_text(yaml.safe_dump(values))
    return str(folder)


def released(base, option, name, **more):
    return lambda folder, downloads: world_file(
        folder, base=base, options={option: str(downloads / name)}, **SMALL | more
    )


def diffusers(write):
    return lambda folder, _: str(tiny_diffusion.write_world(folder, write, steps=3, verifier=SMALL["verifier"]))


def pickled(base, **more):
    return lambda folder, downloads: world_file(folder, **tiny_releases.write(base, folder, downloads), **SMALL | more)


def upstream(folder, _):
    from benchmarks.presets import PRESETS
    from benchmarks.weights import write_weights

    write_weights(PRESETS["tiny"].shapes, folder)
    return "upstream:" + released("flexar-113m", "prior", "prior")(folder, folder)


# For each family, functions that write a copy into a folder, given that of `downloads`, and return its `--world`.
COPIES = {
    "diffusers": {
        "ddpm": diffusers(tiny_diffusion.write_ddpm),
        "stable-diffusion": diffusers(tiny_diffusion.write_stable_diffusion),
    },
    "flexar": {
        "flexar": released("flexar-113m", "prior", "flexar"),
        "gridar": released("gridar-3b", "prior", "gridar", published=None),
        "c2i": released("flexar-c2i", "prior", "c2i"),
    },
    "infinity": {"infinity": pickled("infinity-2b", env={"schedule": [1, 2, 3, 4]})},
    "janus": {"janus": released("janus-pro-1b", "model", "janus", env={"schedule": [3, 6, 9]})},
    "llamagen": {"c2i": pickled("llamagen-c2i"), "t2i": pickled("llamagen-t2i")},
    "semanticist": {"c2i": pickled("semanticist")},
    "sprites": {"sprites": lambda *_: "sprites"},
    "titok": {name: pickled(name) for name in ("titok-l32", "one-d-piece")},
    # The authors' packages are not on PyPI, so this one runs only where they have been installed.
    "upstream": {"upstream": upstream} if all(map(find_spec, ["flextok", "l3m", "flextok_ar"])) else {},
}
ON_CUDA = pytest.param(
    "cuda", marks=[pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
)


def test_every_family_has_a_tiny_copy():
    assert COPIES.keys() == FAMILIES.keys()


@pytest.mark.usefixtures("no_plots")
@pytest.mark.parametrize("device", ["cpu", ON_CUDA])
@pytest.mark.parametrize(("family", "name"), [(family, name) for family in COPIES for name in COPIES[family]])
def test_search_eval_record_train_report_and_check(family, name, device, soto, downloads, tmp_path):
    world = COPIES[family][name](tmp_path / "world", downloads)
    assert read_world_config(world).family == family
    prompts, more = (["1", "207"], ["2", "3"]) if name == "c2i" else (PROMPTS, ["a cat", "a blue kite"])
    (tmp_path / "prompts.txt").write_text("\n".join(prompts))

    def run(*arguments):
        status, printed, error = soto(*arguments, "--world", world, "--device", device, "--json")
        assert status == 0, error
        return json.loads(printed)

    search = ("--agent", "beam", "--budget", "6")
    answer = run("search", prompts[0], *search, "--out", "search")
    assert 1 < answer["spent"] <= 6 and (tmp_path / "search" / "best.png").is_file()

    # These edit, resample and fork states. The evaluator must find their scores again from seed and tokens alone.
    for agent in "smc", "mcts", "revise":
        summary = run("eval", "--prompts", "prompts.txt", "--agent", agent, "--budget", "9", "--out", agent)
        assert 8 < summary["spent"] <= 9 and (device == "cuda" or not summary["rescored"])

    summary = run("eval", "--prompts", "prompts.txt", *search, "--out", "run", "--record", "recording")
    results = [json.loads(line) for line in (tmp_path / "run" / "results.jsonl").read_text().splitlines()]
    assert summary["prompts"] == len(results) == 2 and all((tmp_path / "run" / r["image"]).is_file() for r in results)

    recorded = read_recordings([tmp_path / "recording"])[1]
    assert all(torch.isclose(recorded.scores, torch.tensor(result["score"])).any() for result in results)

    small = ["rounds=[{tasks: 2, budget: 2, relabel: 1}]", "fitting={steps: 2, batch: 4}", "network.width=4"]
    small += ["comparison={budget: 2, agents: [best-of-n]}", f"prompts={json.dumps([*prompts, *more])}"]
    assert "1 held-out" in run("train", "--config", "value", "--out", "critic", "--set", *small)["verdict"]
    assert 2 < run("search", prompts[0], "--agent", "critic", "--budget", "4", "--out", "learned")["spent"] <= 4

    assert soto("report", "run", "--out", "report.html")[0] == 0
    assert results[1]["prompt"] in (tmp_path / "report.html").read_text()

    # Random weights fail the checks, so the command exits 1, but it must get to the end.
    with nullcontext() if family == "sprites" else pytest.raises(SystemExit, match="1"):
        run("check", "--out", "check")
    assert (tmp_path / "check" / "check.png").is_file()
