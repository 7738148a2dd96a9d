import pytest
from huggingface_hub import constants
from tiny_worlds import write_all

from soto_env.models.flexar import labels


@pytest.fixture(scope="session")
def downloads(tmp_path_factory):
    """A folder of tiny checkpoints, which tests must not change."""
    return write_all(tmp_path_factory.mktemp("downloads"))


@pytest.fixture(autouse=True)
def offline(request, monkeypatch, downloads, tmp_path):
    """Unless a test is marked `hub`, it has an empty cache and no network."""
    if not request.node.get_closest_marker("hub"):
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(labels, "NAMES_REPOSITORY", downloads / "names")
        monkeypatch.setattr(labels, "_imagenet_names", labels._imagenet_names.__wrapped__)
