import pytest


@pytest.fixture(autouse=True)
def _offline(offline):
    """No test of a world reaches the hub, unless it is marked `hub`."""
