"""Runs a campaign on a loopback Ray cluster of two nodes, and kills one while its kernel holds a case."""

import os
import sys
from pathlib import Path

from kernelproof._campaigns.ray_cluster import import_ray
from support.campaigns import start, wait_for


def main(arguments):
    import_ray(loopback=True)
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
        cluster.add_node(include_dashboard=False, _system_config=checks)
        os.environ["GATE"] = "second-gate"
        second = cluster.add_node()
        del os.environ["GATE"]
        Path("second-gate").write_text("2")
        process = start(*arguments, "--ray", cluster.address, cwd=".")
        wait_for(Path("waiting"), process)
        cluster.remove_node(second, allow_graceful=False)
        print(process.communicate()[0])
        return process.returncode
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
