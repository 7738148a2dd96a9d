"""Defaults and refusals that come before any search."""

from pathlib import Path

import pytest
from PIL import Image

from soto_agents.run_config import EvalConfig
from soto_env.prompts import benchmarks


@pytest.mark.parametrize("name", ["coco", "coco-all", "dreambench++"])
def test_a_benchmark_that_the_world_cannot_draw_is_not_downloaded(soto, monkeypatch, name):
    monkeypatch.setattr(benchmarks, "fetch", pytest.fail)
    status, _, err = soto("eval", "--prompts", name)
    assert (status, f"'sprites' cannot draw the prompts of {name}" in err) == (2, True)
    assert "Unknown agent" in soto("eval", "--prompts", name, "--world", "toy", "--agent", "bean")[2]


@pytest.mark.parametrize("prompts", ["coco", "mine.txt"])
def test_a_failed_download_is_not_blamed_on_the_prompts(soto, offline, monkeypatch, prompts):
    monkeypatch.setattr(benchmarks, "fetch", pytest.fail)
    Path("mine.txt").write_text("a sunset")
    status, _, err = soto("eval", "--prompts", prompts, "--world", "flexar-3b")
    assert status == 2 and "soto: Cannot download EPFL-VILAB/FlexAR-3B-T2I" in err


def test_reference_images_are_used_unless_the_user_chose_a_verifier(soto):
    Image.new("RGB", (8, 2)).save("cat.png")
    Path("all.csv").write_text("prompt,reference\na photo of a cat,cat.png\n")
    Path("some.csv").write_text("prompt,reference\na photo of a cat,cat.png\na photo of a dog,\n")
    Path("own.yaml").write_text("base: sprites\nverifier: {name: dino, model: facebook/dinov2-base}")

    def planned(prompts, **settings):
        return EvalConfig.parse({"prompts": prompts} | settings).plan().manifest.config

    assert planned("all.csv") == planned("all.csv", verifier="dino")
    assert planned("all.csv", extra_verifiers={"looks": "aesthetic"})["verifier"] == "dino"
    assert planned("all.csv", verifier="sprites")["verifier"] == "sprites"
    for kept in (planned("some.csv"), planned("all.csv", extra_verifiers={"d": "dino"})):
        assert kept["verifier"] is None
    assert planned("all.csv", world="own.yaml")["verifier"] is None


def test_a_time_limit_is_for_each_prompt(toy_yaml):
    settings = {"world": str(toy_yaml), "prompts": ["a cat", "a dog"]}
    assert [len(EvalConfig.parse(settings | more).plan().batches) for more in ({}, {"seconds": 1})] == [1, 2]
