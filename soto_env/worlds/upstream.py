"""The `upstream` family: the `flexar` family's checkpoints, run by the authors' own packages."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch

from soto_env import hub
from soto_env.errors import SotoError
from soto_env.models.flexar.text import t5_source
from soto_env.models.loading import fetch_tokenizer, reading
from soto_env.models.upstream import UpstreamPrior, UpstreamTokenizer
from soto_env.worlds.flexar import WEIGHTS_FILE, FlexARFiles
from soto_env.worlds.memory import Footprint

TOKENIZER_PACKAGES = {"flextok": "apple/ml-flextok"}
PRIOR_PACKAGES = TOKENIZER_PACKAGES | {"l3m": "apple/ml-l3m", "flextok_ar": "EPFL-VILAB/search-over-tokens"}


class UpstreamWorld(FlexARFiles):
    def load_detokenizer(self) -> UpstreamTokenizer:
        _require(TOKENIZER_PACKAGES)
        folder = self.tokenizer_folder(WEIGHTS_FILE)
        with _building(folder):
            if self.options.prior and self.outline.grid:
                import_module("flextok_ar")  # It adds a grid's operations to those that flextok agrees to build.
            return UpstreamTokenizer(folder, self.device)

    def build_prior(self) -> UpstreamPrior:
        _require(PRIOR_PACKAGES)
        folder, text = self.prior_folder(WEIGHTS_FILE), None
        if self.outline.num_classes is None:
            fetch_tokenizer(self.text_encoder)
            text = t5_source(self.text_encoder).fetch(hub.WEIGHTS)
        with _building(folder):
            return UpstreamPrior(folder, text, self.device)

    def measure(self, with_prior: bool) -> Footprint:
        """Sizes are unknown before the models are built. Missing packages are known, and stop a run here."""
        _require(PRIOR_PACKAGES if with_prior and self.options.prior else TOKENIZER_PACKAGES)
        return Footprint()


def _require(packages: dict[str, str]) -> None:
    if missing := [f"{name} (github.com/{repository})" for name, repository in packages.items() if not find_spec(name)]:
        raise SotoError(f"The upstream backend needs these packages installed: {', '.join(missing)}.")


@contextmanager
def _building(folder: Path) -> Iterator[None]:
    with reading(folder), torch.random.fork_rng(devices=[]):  # Their models start from random weights.
        yield
