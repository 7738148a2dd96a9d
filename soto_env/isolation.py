"""Run the models under torch's default settings, whatever the calling program has set."""

import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import ParamSpec, TypeVar

import torch

P = ParamSpec("P")
R = TypeVar("R")

AUTOCAST_DEVICES = ("cpu", "cuda", "mps", "xpu")


@contextmanager
def torch_defaults() -> Iterator[None]:
    """Suspend the caller's autocast, inference mode, default dtype and default device. Gradients stay on or off.

    Torch has one default dtype for the whole process, so other threads see float32 while the block runs.
    """
    if torch.get_num_threads() > 1 and is_forked():
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork, and the child would wait for them forever.
    with ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, AUTOCAST_DEVICES):
            stack.enter_context(torch.autocast(device, enabled=False))
        if torch.is_inference_mode_enabled():
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.no_grad())  # Leaving inference mode turns gradients on.
        if (dtype := torch.get_default_dtype()) != torch.float32:
            stack.callback(torch.set_default_dtype, dtype)
            torch.set_default_dtype(torch.float32)
        if torch.empty(0).device.type != "cpu":
            stack.enter_context(torch.device("cpu"))
        yield


def isolated(function: Callable[P, R]) -> Callable[P, R]:
    """Make a function run under `torch_defaults`, without gradients."""

    @wraps(function)
    def call(*args: P.args, **keywords: P.kwargs) -> R:
        with torch_defaults(), torch.no_grad():
            return function(*args, **keywords)

    return call


def is_forked() -> bool:
    """Whether `multiprocessing` forked this process, as `AsyncVectorEnv` does by default on Linux."""
    return multiprocessing.parent_process() is not None and multiprocessing.get_start_method(allow_none=True) == "fork"
