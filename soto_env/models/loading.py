"""Loading other libraries' networks strictly, and counting their cost."""

import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from soto_env import hub
from soto_env.errors import CheckpointError, SotoError
from soto_env.models.checkpoint import check_shapes
from soto_env.models.linear import freeze


def assign_weights(
    module: nn.Module, state: Mapping[str, Tensor], path: Path, device: torch.device, dtype: torch.dtype
) -> None:
    """Give a module, which may be on the meta device, exactly the tensors read from `path`, and freeze it."""
    expected, found = ({name: list(tensor.shape) for name, tensor in d.items()} for d in (module.state_dict(), state))
    check_shapes(path, expected, found)
    placed = {name: t.to(device, dtype if t.is_floating_point() else t.dtype) for name, t in state.items()}
    module.load_state_dict(placed, assign=True)
    freeze(module)


def load_pretrained(
    kind: Any, folder: Path, device: torch.device, dtype: torch.dtype, variant: str | None = None
) -> Any:
    """Load a transformers model class from a folder, refusing weights that transformers would fill in at random."""
    with reading(folder), _quiet_transformers():
        model, report = kind.from_pretrained(
            folder,
            dtype=dtype,
            variant=variant,
            local_files_only=True,
            trust_remote_code=False,
            weights_only=True,
            output_loading_info=True,
            ignore_mismatched_sizes=True,
        )
    check_report(folder, report)
    freeze(model)
    return model.to(device)


def check_report(folder: Path, report: Mapping[str, Any]) -> None:
    """Refuse a model whose loading report, from transformers or diffusers, lists a tensor at fault."""
    faults = [f"tensor {name} is missing" for name in sorted(report["missing_keys"])]
    faults += [f"tensor {name} has the wrong shape" for name, *_ in sorted(report["mismatched_keys"])]
    # DETR's checkpoint keeps the training counters of the batch norms that its network freezes.
    extra = [name for name in report["unexpected_keys"] if not name.endswith(".num_batches_tracked")]
    faults += [f"tensor {name} is left over" for name in sorted(extra)]
    if faults:
        raise CheckpointError(f"{folder} does not match its config: {faults[0]}.", folder)


def fetch_tokenizer(source: str | Path, licence: str | None = None) -> Path:
    """Return a folder with the transformers tokenizer of a repository or folder."""
    vocabulary = ("tokenizer.json", "spiece.model", "vocab.json", "vocab.txt")
    optional = ["config.json", "special_tokens_map.json", "merges.txt", "spiece.model"]
    return hub.fetch(source, ["tokenizer_config.json", vocabulary], optional=optional, licence=licence)


def tokenizer_source(folder: Path, otherwise: str) -> str | Path:
    """Prefer a tokenizer in the model's own folder, so that one folder serves a machine without a network."""
    return folder if (folder / "tokenizer_config.json").is_file() else otherwise


def load_tokenizer(source: str | Path, licence: str | None = None) -> Any:
    """Load a transformers tokenizer from a repository or folder."""
    folder = fetch_tokenizer(source, licence)
    from transformers import AutoTokenizer

    with reading(folder), _quiet_transformers():
        return AutoTokenizer.from_pretrained(folder, local_files_only=True, trust_remote_code=False)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a library's failure on a user's model files, whatever its type, into a short `SotoError`."""
    try:
        yield
    except (SotoError, MemoryError, torch.OutOfMemoryError):
        raise
    except pickle.UnpicklingError as error:  # torch's own message suggests running the file's code.
        raise SotoError(f"Cannot read {path}: it is damaged, or holds more than tensors.") from error
    except Exception as error:
        reason = " ".join(str(error).split())
        raise CheckpointError(f"Cannot load {path}: {type(error).__name__}: {reason:.200}", path) from error


def count_flops(module: nn.Module, *args: Tensor, **kwargs: Tensor) -> float:
    """Count the FLOPs of `module(*args, **kwargs)` from shapes alone: the call runs on the meta device."""
    from torch.utils.flop_counter import FlopCounterMode

    def blank(tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor, device="meta", dtype=torch.float32 if tensor.is_floating_point() else None)

    state = {name: blank(tensor) for name, tensor in chain(module.named_parameters(), module.named_buffers())}
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        torch.func.functional_call(module, state, tuple(map(blank, args)), {k: blank(v) for k, v in kwargs.items()})
    return float(counter.get_total_flops())


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Hold back transformers' warnings: it has some for sound released configs, and real faults are raised here."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)
