"""Workers as plain processes of this machine.

They are not `multiprocessing`'s, which would run the caller's script again in each one, and outlive a killed parent.
"""

import os
import pickle
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import cloudpickle
import torch

from soto_env.evaluation import worker
from soto_env.evaluation.pool import Host, WorkerDiedError, WorkerPool


class LocalWorker:
    """A process that runs `worker.py`, with some more environment variables."""

    def __init__(self, variables: Mapping[str, str]) -> None:
        environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path)), **variables}
        command = [sys.executable, "-P", worker.__file__]
        self._process: Any = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        self._send(Host())

    def call(self, method: str, *arguments: Any) -> Any:
        self._send((method, arguments))
        try:
            reply = pickle.load(self._process.stdout)
        except (EOFError, pickle.UnpicklingError):
            raise WorkerDiedError(f"exit status {self._process.wait()}") from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        for pipe in (self._process.stdin, self._process.stdout):
            with suppress(BrokenPipeError):
                pipe.close()

    def _send(self, message: object) -> None:
        data = cloudpickle.dumps(message)
        with suppress(BrokenPipeError):  # The missing reply tells of a dead worker.
            pickle.dump(data, self._process.stdin)
            self._process.stdin.flush()


def local_pool(device: str | None, workers: int) -> WorkerPool:
    """Return a pool whose workers share the cores evenly, and take the GPUs in turn."""
    count = torch.cuda.device_count()
    device = device or ("cuda" if count else "cpu")
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    gpus = visible.split(",")[:count] if visible else [str(number) for number in range(count)]
    threads = str(max(torch.get_num_threads() // workers, 1))

    def start(slot: int) -> LocalWorker:
        own_gpu = {"CUDA_VISIBLE_DEVICES": gpus[slot % count]} if device == "cuda" and count else {}
        return LocalWorker({"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads} | own_gpu)

    return WorkerPool(device, workers, start)
