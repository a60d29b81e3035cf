"""A real Ray cluster on 127.0.0.1 that contacts nothing else, for tests and the benchmark.

Run as a script, this is the process that owns the nodes. They end when its standard input closes.
"""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

# Ray reads these on import, so a driver needs them first too.
LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Or Ray finds its own address by a route to a public one.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "off",  # Ray reports that reporting is off, unless this is no URL.
    "RAY_ENABLE_AUTO_CONNECT": "0",  # Or a stray call starts a cluster, with none of these settings.
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(16),
    "no_proxy": "127.0.0.1,localhost",
}
_QUICK_TO_NOTICE_A_DEATH = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 3,
}


class LoopbackCluster:
    """Starts with a head that has no CPUs, so that every actor lands on a node that may be killed."""

    def __init__(self):
        self._home = tempfile.TemporaryDirectory(prefix="ray", dir="/tmp")  # Short, for Ray's sockets.
        # Without this file Ray asks the clouds' metadata addresses where it is, even with reporting off.
        Path(self._home.name, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        self.environment = LOOPBACK | {"RAY_TMPDIR": self._home.name}
        own = {"HOME": self._home.name, "PYTHONPATH": str(Path(__file__).parent)}
        self._keeper = subprocess.Popen(
            [sys.executable, __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | self.environment | own,
            text=True,
            start_new_session=True,
        )
        try:
            self.address = self._answer()
        except BaseException:
            self.close()
            raise

    def add_node(self, cpus=1):
        """The node's id, and the process of its raylet."""
        print(cpus, file=self._keeper.stdin, flush=True)
        node_id, pid = self._answer()
        return node_id, psutil.Process(pid)

    def kill_node(self, raylet):
        """As a power cut would: no process gets to tidy up."""
        _kill([raylet, *raylet.children(recursive=True)])

    def processes(self):
        keeper = psutil.Process(self._keeper.pid)
        return [keeper, *keeper.children(recursive=True)]

    def close(self):
        _kill(self.processes())
        self._keeper.communicate()
        self._home.cleanup()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _answer(self):
        line = self._keeper.stdout.readline()
        if not line:
            raise RuntimeError("The Ray cluster did not start. Its standard error says why.")
        return json.loads(line)


def _kill(processes):
    for end in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                end(process)


def _keep():
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    from ray.cluster_utils import Cluster

    cluster = Cluster(enable_token_auth=True)
    # Naming the TPUs stops Ray from looking for them, which can lead it to a metadata address.
    node = {"node_ip_address": "127.0.0.1", "resources": {"TPU": 0}, "object_store_memory": 80 << 20}
    head = {"include_dashboard": False, "no_monitor": True, "_system_config": _QUICK_TO_NOTICE_A_DEATH}
    cluster.add_node(num_cpus=0, **node, **head)
    print(json.dumps(cluster.address), file=answers, flush=True)
    for line in sys.stdin:
        added = cluster.add_node(num_cpus=int(line), **node)
        raylet = added.all_processes["raylet"][0].process
        print(json.dumps([added.node_id, raylet.pid]), file=answers, flush=True)
    cluster.shutdown()


if __name__ == "__main__":
    _keep()
