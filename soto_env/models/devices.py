"""How the networks run on a GPU: the attention backends, and CUDA graphs."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

# cuDNN's attention is left out, since it builds a plan for each new shape.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def attention_backends(like: Tensor) -> AbstractContextManager:
    """Return a context in which attention on the device of `like` uses only `ATTENTION_BACKENDS`."""
    return sdpa_kernel(ATTENTION_BACKENDS) if like.is_cuda else nullcontext()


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
            if self._latest is None:
                work(given)  # cuBLAS sets up its workspace on a stream's first use.
            with torch.inference_mode(False):  # It makes state for the default generator, which other graphs share.
                graph.capture_begin(self._latest and self._latest.pool(), capture_error_mode="thread_local")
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
