"""Real Ray processes, all on loopback."""

import ipaddress
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import ray
from faulty_world import contents, install
from ray.cluster_utils import Cluster
from ray_loopback import NO_TPUS, contained

from soto_agents.run_config import EvalConfig
from soto_env import SotoError
from soto_env.evaluation import pool
from soto_env.evaluation.ray_pool import connected, plan_workers
from soto_env.evaluation.run_folder import Run


@pytest.fixture
def config(tmp_path, monkeypatch):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:  # A socket's path has a small limit.
        monkeypatch.setenv("RAY_TMPDIR", short)
        monkeypatch.setenv("RAY_AUTH_MODE", "token")
        monkeypatch.setenv("RAY_AUTH_TOKEN", "for-this-test")  # Ray would store one in the home folder.
        with contained():
            yield EvalConfig.parse(install(tmp_path, monkeypatch))


@pytest.fixture
def expected(config, tmp_path):
    run = config.run(tmp_path / "alone")
    (tmp_path / "loads").unlink()
    return contents(run)


def check_loopback(processes):
    commands, addresses = [], set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            commands.append(" ".join(process.cmdline()))
            addresses.update(end.ip for c in process.net_connections() for end in (c.laddr, c.raddr) if end)
    assert addresses
    assert all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses), addresses
    assert any("gcs_server" in command for command in commands)
    assert not any("dashboard.py" in command for command in commands)


def test_two_nodes_give_the_same_results_though_one_is_lost(config, expected, tmp_path, monkeypatch):
    cluster, others = Cluster(), set(psutil.Process().children(recursive=True))

    def lose_the_node(done, total):
        if done and cluster.worker_nodes:
            check_loopback(set(psutil.Process().children(recursive=True)) - others)
            cluster.remove_node(second, allow_graceful=False)

    try:
        quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 200}
        cluster.add_node(resources=dict(NO_TPUS), include_dashboard=False, _system_config=quick)
        second = cluster.add_node(resources=dict(NO_TPUS))
        (cue := tmp_path / "stall on node").write_text(second.node_id)
        assert contents(config.run(tmp_path / "run", ray=cluster.address, progress=lose_the_node)) == expected
        assert (tmp_path / "stalled").exists()
        assert len((tmp_path / "loads").read_text().split()) == 2
        assert not ray.is_initialized()
        cue.unlink()

        with connected(cluster.address):
            with pytest.raises(SotoError, match=r"^This world cannot draw 'dragon'\.$"):
                config.model_copy(update={"prompts": ("a dragon",)}).run(tmp_path / "refused", ray="auto")
            assert not (tmp_path / "refused").exists()

            monkeypatch.setattr(pool, "MAX_DEATHS", 1)
            (tmp_path / "die at prompt 4").touch()
            with pytest.raises(SotoError, match="died on the same tasks"):
                config.run(tmp_path / "fatal", ray="auto")
            assert contents(Run.open(tmp_path / "fatal")) == expected[:4]
            assert ray.is_initialized()
    finally:
        cluster.shutdown()


def test_mistakes_are_refused_before_ray_connects(config, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        for given, message in [(address, "Cannot join.*refused"), ("127.0.0.1", "HOST:PORT")]:
            with pytest.raises(SotoError, match=message):
                config.run(tmp_path / "run", ray=given)
        with pytest.raises(SotoError, match="without a number"):
            config.model_copy(update={"device": "cuda:1"}).run(tmp_path / "run", ray=address)
    assert not Path(tmp_path, "run").exists()


def test_a_worker_gets_one_gpu_or_a_share_of_a_nodes_cores():
    nodes = [{"CPU": 8, "GPU": 2}, {"CPU": 6, "GPU": 1}, {}]
    assert plan_workers(nodes, None, None) == ("cuda", 3, {"num_cpus": 1, "num_gpus": 1})
    assert plan_workers(nodes, "cpu", None) == ("cpu", 2, {"num_cpus": 6})
    assert plan_workers(nodes, "cpu", 3) == ("cpu", 3, {"num_cpus": 3})
    with pytest.raises(SotoError, match="has none"):
        plan_workers([{"CPU": 4}], "cuda", None)
