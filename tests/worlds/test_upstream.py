from importlib.util import find_spec

import pytest
import yaml

from soto_agents.cli import main
from soto_env import SotoError, load_world
from soto_env.models.hydra import Node
from soto_env.models.upstream import read_tree


@pytest.mark.skipif(bool(find_spec("flextok")), reason="the authors' packages are installed")
def test_missing_packages_are_named_before_any_download(capsys):
    assert main(["search", "a red car", "--world", "upstream:flexar-3b"]) == 2
    assert "flextok (github.com/apple/ml-flextok)" in capsys.readouterr().err


def test_other_families_have_no_upstream():
    with pytest.raises(SotoError, match="only FlexAR and FlexTok"):
        load_world("upstream:janus-pro-1b")


@pytest.mark.parametrize("target", ["builtins.print", "torch.nn.functional.torch.load", "torch.nnx.Linear"])
def test_only_model_classes_are_built(tmp_path, target):
    def read(name):
        (tmp_path / "config.yaml").write_text(yaml.safe_dump({"model": {"layers": [{"_target_": name}]}}))
        return read_tree(Node.load(tmp_path / "config.yaml"), "model")

    assert read("torch.nn.GELU") == {"layers": [{"_target_": "torch.nn.GELU"}]}
    with pytest.raises(SotoError, match=r"model\.layers\.0\._target_"):
        read(target)
