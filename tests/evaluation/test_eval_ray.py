"""Real Ray processes, all on loopback."""

import ipaddress
import socket
import tempfile
from pathlib import Path

import psutil
import pytest
import ray
from faulty_world import contents, install
from ray.cluster_utils import Cluster

from soto_agents.run_config import EvalConfig
from soto_env import SotoError
from soto_env.evaluation import ray_pool
from soto_env.evaluation.ray_cluster import NO_TPUS, connected, contained
from soto_env.evaluation.ray_pool import plan_workers
from soto_env.evaluation.run_folder import Run


@pytest.fixture
def config(tmp_path, monkeypatch):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:  # A socket's path has a small limit.
        monkeypatch.setenv("RAY_TMPDIR", short)
        monkeypatch.setenv("RAY_AUTH_MODE", "token")
        monkeypatch.setenv("RAY_AUTH_TOKEN", "for-this-test")  # Ray would store one in the home folder.
        yield EvalConfig.parse(install(tmp_path, monkeypatch))


@pytest.fixture
def expected(config, tmp_path):
    run = config.run(tmp_path / "alone")
    (tmp_path / "loads").unlink()
    return contents(run)


def test_local_workers_stay_on_loopback_and_redo_a_killed_workers_tasks(config, expected, tmp_path, capsys):
    others, commands, addresses = set(psutil.Process().children(recursive=True)), [], set()

    def look(done, total):
        for process in set(psutil.Process().children(recursive=True)) - others if done == 0 else ():
            try:
                commands.append(" ".join(process.cmdline()))
                addresses.update(end.ip for c in process.net_connections() for end in (c.laddr, c.raddr) if end)
            except psutil.NoSuchProcess:
                continue

    (tmp_path / "die at prompt 5").touch()
    assert contents(config.run(tmp_path / "run", workers=2, progress=look)) == expected
    assert capsys.readouterr().err.count("A worker died") == 1
    loads = (tmp_path / "loads").read_text().split()
    assert 2 <= len(loads) == len(set(loads)) <= 3
    assert not ray.is_initialized()

    assert addresses
    assert all(ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback for address in addresses), addresses
    assert any("gcs_server" in command for command in commands)
    assert not any("dashboard.py" in command for command in commands)


def test_two_nodes_give_the_same_results_though_one_is_lost(config, expected, tmp_path, monkeypatch):
    cluster = Cluster()

    def lose_the_node(done, total):
        if done and cluster.worker_nodes:
            cluster.remove_node(second, allow_graceful=False)

    try:
        with contained():
            quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 200}
            cluster.add_node(resources=dict(NO_TPUS), include_dashboard=False, _system_config=quick)
            second = cluster.add_node(resources=dict(NO_TPUS))
        (cue := tmp_path / "stall on node").write_text(second.node_id)
        assert contents(config.run(tmp_path / "run", ray=cluster.address, progress=lose_the_node)) == expected
        assert (tmp_path / "stalled").exists()
        assert len((tmp_path / "loads").read_text().split()) == 2
        cue.unlink()

        with connected(cluster.address, None):
            with pytest.raises(SotoError, match=r"^This world cannot draw 'dragon'\.$"):
                config.model_copy(update={"prompts": ("a dragon",)}).run(tmp_path / "refused", ray="auto")
            assert not (tmp_path / "refused").exists()

            monkeypatch.setattr(ray_pool, "MAX_DEATHS", 1)
            (tmp_path / "die at prompt 4").touch()
            with pytest.raises(SotoError, match="died on the same tasks"):
                config.run(tmp_path / "fatal", ray="auto")
            assert contents(Run.open(tmp_path / "fatal")) == expected[:4]
            assert ray.is_initialized()
    finally:
        cluster.shutdown()


def test_mistakes_are_refused_before_ray_starts(config, tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        for options, message in [
            ({"ray": f"127.0.0.1:{deaf.getsockname()[1]}"}, "Cannot join.*refused"),
            ({"ray": "127.0.0.1"}, "HOST:PORT"),
            ({"workers": 0}, "from 1 to"),
        ]:
            with pytest.raises(SotoError, match=message):
                config.run(tmp_path / "run", **options)
    with pytest.raises(SotoError, match="CUDA_VISIBLE_DEVICES"):
        config.model_copy(update={"device": "cuda:1"}).run(tmp_path / "run", workers=2)
    assert not Path(tmp_path, "run").exists()


def test_a_worker_gets_one_gpu_or_a_share_of_a_nodes_cores():
    nodes = [{"CPU": 8, "GPU": 2}, {"CPU": 6, "GPU": 1}, {}]
    assert plan_workers(nodes, None, None, local=False) == ("cuda", 3, {"num_cpus": 1, "num_gpus": 1})
    assert plan_workers(nodes, "cpu", None, local=False) == ("cpu", 2, {"num_cpus": 6})
    assert plan_workers(nodes, "cpu", 3, local=False) == ("cpu", 3, {"num_cpus": 3})
    with pytest.raises(SotoError, match="Ray has 2"):
        plan_workers(nodes[:1], None, 3, local=True)
    with pytest.raises(SotoError, match="Ray has 0"):
        plan_workers([{"CPU": 4}], "cuda", None, local=False)
