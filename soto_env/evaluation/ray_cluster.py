"""Start a private Ray or join a cluster, without reaching for any other address."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import ray
import torch
from ray import _raylet
from ray._private import node, ray_constants

from soto_env.errors import SotoError

CONNECT_SECONDS = 5
OBJECT_STORE_BYTES = 2**29  # It only ever holds a batch for each worker.
NO_TPUS = {"TPU": 0}  # Ray asks Google's metadata server about any TPU that it finds.


@contextmanager
def contained() -> Iterator[None]:
    """Keep the Ray nodes that start within the block on loopback. Ray has no public option for these patches.

    - In cluster mode Ray listens on the machine's outward address, which it finds by connecting a socket to a
      public DNS server. It reads the switch at import, so the variable is enough only for its child processes.
    - Even without a dashboard and with usage reports off, it starts an API server that queries the cloud metadata
      addresses of Azure, Google and AWS. Nothing here needs that server.
    - A node crashes if its helper processes take 15 seconds to report their ports, as they do on a busy machine.
      It is told in advance: one gets a free port, and the dashboard's get Ray's mark for "not in use".
    """
    start_raylet = node.Node.start_raylet

    def start_with_ports(self: node.Node, *args: Any, **kwargs: Any) -> None:
        for name in ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN"):
            port_name = getattr(_raylet, f"{name}_PORT_NAME")
            _raylet.persist_port(self.get_session_dir_path(), self.node_id, port_name, -1)  # type: ignore[attr-defined]
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._ray_params.runtime_env_agent_port = free.getsockname()[1]
        start_raylet(self, *args, **kwargs)

    variables = {
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",  # The command's own priority. At Ray's 15, workers starve on a shared machine.
    }
    with (
        patch.dict(os.environ, variables),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        patch.object(node.Node, "start_api_server"),
        patch.object(node.Node, "start_raylet", start_with_ports),
    ):
        yield


@contextmanager
def connected(address: str | None, workers: int | None) -> Iterator[None]:
    """Join the cluster at `address`, or start one for `workers`. A connection that the caller made is used as it is."""
    if ray.is_initialized():
        yield
        return
    try:
        with contained():
            if address is None:
                _start(workers or 1)
            else:
                _join(address)
        yield
    finally:
        ray.shutdown()


def _start(workers: int) -> None:
    try:
        ray.init(
            "local",  # Otherwise RAY_ADDRESS, or a cluster that runs on this machine, would be joined.
            num_cpus=max(torch.get_num_threads(), workers),
            num_gpus=torch.cuda.device_count(),
            resources=dict(NO_TPUS),
            object_store_memory=OBJECT_STORE_BYTES,
            include_dashboard=False,
            logging_level=logging.ERROR,
        )
    except Exception as error:  # Ray raises a bare Exception when a busy machine starts its processes too slowly.
        raise SotoError(f"Ray did not start: {error!s:.300}") from error


def _join(address: str) -> None:
    try:
        if address != "auto":  # Ray itself would retry for minutes.
            place = urlsplit(f"//{address}")
            if "/" in address or not (place.hostname and place.port):
                raise ValueError("expected HOST:PORT or 'auto'")
            socket.create_connection((place.hostname, place.port), CONNECT_SECONDS).close()
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError, ray.exceptions.RayError) as error:
        reason = " ".join(str(error).split()).rstrip(".")
        raise SotoError(f"Cannot join the Ray cluster at {address!r}: {reason:.300}.") from error
