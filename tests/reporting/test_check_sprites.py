"""`soto check` on the bundled world, whole and with weights that load but are wrong."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from soto_agents.cli import main
from soto_env.worlds.sprites.loader import SHIPPED


@pytest.mark.parametrize("world", ["sprites", "sprites-grid"])
def test_the_bundled_worlds_pass(world, capsys):
    assert main(["check", "--world", world]) == 0
    assert capsys.readouterr().out.count("PASS") == 2


@pytest.mark.parametrize(
    ("file", "tensor", "failing"),
    [
        ("sprites/tokenizer/model", "decoder.module_dict.codes.proj.weight", "round trip of samples"),
        ("sprites/prior/model", "models.ar_image_model.head.linear.weight", "verifier on samples"),
        ("verifier", "words.weight", "verifier on samples"),
    ],
)
def test_a_reversed_tensor_fails(file, tensor, failing, tmp_path, capsys):
    path = shutil.copytree(SHIPPED, tmp_path / "weights") / f"{file}.safetensors"
    tensors = {name: value.clone() for name, value in load_file(path).items()}
    save_file(tensors | {tensor: tensors[tensor].flip(0)}, path)
    (tmp_path / "world.yaml").write_text("base: sprites\noptions: {weights: weights}\n")
    with pytest.raises(SystemExit, match="1"):
        main(["check", "--world", str(tmp_path), "--json"])
    assert failing in [
        check["name"] for check in json.loads(capsys.readouterr().out)["checks"] if check["status"] == "fail"
    ]


def test_a_world_that_cannot_draw_shapes_needs_its_prior(capsys):
    assert main(["check", "--prior", "uniform"]) == 2
    assert "needs a prior" in capsys.readouterr().err
