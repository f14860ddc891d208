"""Runs a campaign on a loopback Ray cluster, in a process of its own, since Ray changes the environment."""

import os
import sys
from pathlib import Path

from kernelproof._campaigns.ray_cluster import import_ray
from support.campaigns import start, wait_for


def kill_one_of_two_nodes(cluster, arguments):
    """While its kernel holds a case."""
    checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
    cluster.add_node(include_dashboard=False, _system_config=checks)
    os.environ["GATE"] = "second-gate"
    second = cluster.add_node()
    del os.environ["GATE"]
    Path("second-gate").write_text("." * 2)
    process = start(*arguments, "--ray", cluster.address, cwd=".")
    wait_for(Path("waiting"), process)
    cluster.remove_node(second, allow_graceful=False)
    return process


def declare_two_gpus(cluster, arguments):
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    cluster.add_node(include_dashboard=False, num_gpus=2)
    return start(*arguments, "--ray", cluster.address, cwd=".")


def declare_no_gpu(cluster, arguments):
    cluster.add_node(include_dashboard=False, num_gpus=0)
    return start(*arguments, "--ray", cluster.address, cwd=".")


if __name__ == "__main__":
    import_ray(loopback=True)
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        process = globals()[sys.argv[1]](cluster, sys.argv[2:])
        print(process.communicate()[0])
    finally:
        cluster.shutdown()
    sys.exit(process.returncode)
