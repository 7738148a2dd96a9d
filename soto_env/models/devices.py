"""How the networks run on a GPU: the attention backends, compilation and CUDA graphs."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

# cuDNN's attention is left out, since it builds a plan for each new shape.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attention_backends(like: Tensor) -> AbstractContextManager:
    """Return a context in which attention on the device of `like` uses only `ATTENTION_BACKENDS`."""
    return sdpa_kernel(ATTENTION_BACKENDS) if like.is_cuda else nullcontext()


def compile_graph(function: Callable[..., Tensor], **options: Any) -> Callable[..., Tensor]:
    """Return `function` compiled as one graph. Where that fails, as without Triton, it warns and runs as it is."""
    from torch._dynamo.exc import FailOnRecompileLimitHit, TorchDynamoException

    shapes: Any = import_module("torch.fx.experimental._config")
    current = torch.compile(function, fullgraph=True, **options)

    def run(*arguments: Any) -> Tensor:
        nonlocal current
        try:
            # Sizes that happen to be equal in the first call may differ later. Floats are constants.
            with shapes.patch(use_duck_shape=False), torch._dynamo.config.patch(specialize_float=True):
                return current(*arguments)
        except (TorchDynamoException, FailOnRecompileLimitHit) as error:
            warnings.warn(f"Running without torch.compile, which failed: {error!s:.200}", stacklevel=1)
            current = function
            return function(*arguments)

    return run


class GraphRecorder:
    """Records CUDA graphs that share one pool of memory, so recording again allocates nothing."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device)
        self._latest: torch.cuda.CUDAGraph | None = None  # The pool lives as long as one of its graphs.

    def record(self, work: Callable[[Tensor], Tensor], example: Tensor) -> Callable[[Tensor], Tensor]:
        """Return `work` as one launch. All else that it reads must stay in place, and running it twice must be safe."""
        given, graph = example.clone(), torch.cuda.CUDAGraph()
        main = torch.cuda.current_stream(given.device)
        self._stream.wait_stream(main)
        # `torch.cuda.graph` would also wait for the device and empty the allocator's cache.
        with torch.cuda.stream(self._stream):
            work(given)  # Compilation and cuBLAS's set-up cannot be recorded.
            with torch.inference_mode(False):  # It makes state for the default generator, which other graphs share.
                graph.capture_begin(self._latest.pool() if self._latest else None, capture_error_mode="thread_local")
            try:
                result = work(given)
            finally:
                graph.capture_end()
        main.wait_stream(self._stream)
        self._latest = graph

        def replay(x: Tensor) -> Tensor:
            given.copy_(x)
            graph.replay()
            return result.clone()  # The pool's other graphs may write over it.

        return replay
