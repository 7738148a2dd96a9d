"""Keep the tests' Ray cluster on loopback."""

import os
import socket
from contextlib import contextmanager
from unittest.mock import patch

from ray import _raylet
from ray._private import node, ray_constants

NO_TPUS = {"TPU": 0}  # Ray asks Google's metadata server about any TPU that it finds.


@contextmanager
def contained():
    """Keep the Ray nodes and drivers of the block on loopback. Ray has no public option for these patches.

    - In cluster mode Ray listens on the machine's outward address, which it finds by connecting a socket to a
      public DNS server. It reads the switch at import, so the variable is enough only for its child processes.
    - Even without a dashboard and with usage reports off, it starts an API server that queries the cloud metadata
      addresses of Azure, Google and AWS. Nothing here needs that server.
    - A node crashes if its helper processes take 15 seconds to report their ports, as they do on a busy machine.
      It is told in advance: one gets a free port, and the dashboard's get Ray's mark for "not in use".
    """
    start_raylet = node.Node.start_raylet

    def start_with_ports(self, *args, **kwargs):
        for name in ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN"):
            port_name = getattr(_raylet, f"{name}_PORT_NAME")
            _raylet.persist_port(self.get_session_dir_path(), self.node_id, port_name, -1)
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
