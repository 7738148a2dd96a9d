"""Workers as actors of a Ray cluster that the user has started."""

import logging
import math
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import ray
from ray.exceptions import RayError, RayTaskError

from soto_env.errors import SotoError
from soto_env.evaluation.pool import Host, WorkerDiedError, WorkerPool

CONNECT_SECONDS = 5


class RayWorker:
    """An actor. Ray's own retries are left off: they wait for that very actor, even if its machine is gone."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            return ray.get(getattr(self._actor, method).remote(*arguments))
        except RayTaskError as error:
            if isinstance(error.cause, SotoError | OSError):
                raise error.cause from None
            raise
        except RayError as error:
            raise WorkerDiedError(type(error).__name__) from error

    def stop(self) -> None:
        ray.kill(self._actor)


@contextmanager
def ray_pool(device: str | None, workers: int | None, address: str) -> Iterator[WorkerPool]:
    """Yield a pool on the cluster at `address`."""
    if device and device.startswith("cuda:"):
        raise SotoError("Ray gives each worker a GPU of its own. Use the device 'cuda', without a number.")
    with connected(address):
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        device, size, resources = plan_workers(nodes, device, workers)
        actor: Any = ray.remote(**resources)(Host)
        with WorkerPool(device, size, lambda slot: RayWorker(actor.remote())) as pool:
            yield pool


def plan_workers(
    nodes: Sequence[dict[str, float]], device: str | None, workers: int | None
) -> tuple[str, int, dict[str, Any]]:
    """Return the workers' device, number and resources: by default one for each GPU, or else for each node."""
    gpus = int(sum(node.get("GPU", 0) for node in nodes))
    device = device or ("cuda" if gpus else "cpu")
    if device == "cuda":
        if not gpus:
            raise SotoError("Each worker needs a GPU, and the Ray cluster has none. Use the device 'cpu'.")
        return device, workers or gpus, {"num_cpus": 1, "num_gpus": 1}
    cores = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1] or [1]
    workers = workers or len(cores)
    # Ray gives an actor as many threads as it has CPUs.
    return device, workers, {"num_cpus": max(min(cores) // math.ceil(workers / len(cores)), 1)}


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Join the cluster at `address`. A connection that the caller made is used as it is."""
    if ray.is_initialized():
        yield
        return
    try:
        _join(address)
        yield
    finally:
        ray.shutdown()


def _join(address: str) -> None:
    try:
        if address != "auto":  # Ray itself would retry for minutes.
            place = urlsplit(f"//{address}")
            if "/" in address or not (place.hostname and place.port):
                raise ValueError("expected HOST:PORT or 'auto'")
            socket.create_connection((place.hostname, place.port), CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError, RayError) as error:
        reason = " ".join(str(error).split()).rstrip(".")
        raise SotoError(f"Cannot join the Ray cluster at {address!r}: {reason:.300}.") from error
