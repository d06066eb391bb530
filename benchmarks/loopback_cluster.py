"""A Ray cluster of several nodes on this machine's loopback, for benchmarks and tests."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from orchestrator.cluster import janitor
from orchestrator.cluster.embedded import environment, loopback_settings, make_ray_folder, private_home

# A lost node is noticed in seconds, where Ray's defaults take twenty.
_QUICK_HEALTH_CHECKS = {
    "health_check_initial_delay_ms": 1000,
    "health_check_period_ms": 1000,
    "health_check_failure_threshold": 3,
}


class LoopbackCluster:
    """A head, which runs no trials unless it is given resources, and nodes that come and go."""

    def __init__(self, folder: Path, **head: Any) -> None:
        from ray.cluster_utils import Cluster

        self.folder = folder
        self._cluster = Cluster()
        self._processes: dict[Any, list[psutil.Process]] = {}
        with private_home(folder):
            settings = {"num_cpus": 0, "dashboard_port": 0, "_system_config": _QUICK_HEALTH_CHECKS}
            self.head = self.add_node(**settings | head)
        self.address: str = self._cluster.address

    def add_node(self, cwd: Path | None = None, env: dict[str, str] | None = None, **resources: Any) -> Any:
        """Starts a node, in a current folder and with environment variables of its own."""
        resources.setdefault("include_dashboard", False)
        with contextlib.chdir(cwd or self.folder), environment({"CUDA_VISIBLE_DEVICES": None, **(env or {})}):
            node = self._cluster.add_node(
                node_ip_address="127.0.0.1", dashboard_agent_listen_port=0, **resources
            )
        started = [info.process.pid for infos in node.all_processes.values() for info in infos]
        self._processes[node] = list(map(psutil.Process, started))
        return node

    @property
    def nodes(self) -> list[Any]:
        """All but the head."""
        return [node for node in self._processes if node is not self.head]

    def processes(self, node: Any) -> list[psutil.Process]:
        """A node's own processes and its workers."""
        return janitor.with_children(self._processes[node])

    def kill_node(self, node: Any) -> None:
        """Ends all of a node's processes at once, as a power cut would."""
        for process in self.processes(node):
            with contextlib.suppress(psutil.Error):
                process.kill()
        del self._processes[node]
        node.kill_all_processes(check_alive=False, wait=True)
        self._cluster.worker_nodes.discard(node)

    def close(self) -> None:
        """Ends every node."""
        for node in [*self.nodes, self.head]:
            self.kill_node(node)
        self._cluster.global_state.disconnect()
        self._cluster._auth_mode.restore()


@contextlib.contextmanager
def loopback_cluster(**head: Any) -> Iterator[LoopbackCluster]:
    """While it is open, this process and those that it starts have the settings and the token to join."""
    folder = make_ray_folder()
    try:
        with loopback_settings(), environment({"RAY_TMPDIR": os.fspath(folder)}):
            cluster = LoopbackCluster(folder, **head)
            try:
                yield cluster
            finally:
                cluster.close()
    finally:
        shutil.rmtree(folder, ignore_errors=True)
