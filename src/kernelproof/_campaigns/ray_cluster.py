"""Reaching a Ray cluster, or starting one that stays on this machine's loopback interface."""

import logging
import os
import socket
import subprocess
import sys
from importlib.util import find_spec
from typing import Any
from urllib.parse import urlsplit

from kernelproof._errors import InputError

LOCAL = "local"
_CONNECT_SECONDS = 10
_OBJECT_STORE_BYTES = 1 << 27  # only small answers pass through it


def check_address(address: str) -> None:
    """Refuses an address at which nothing answers, which Ray itself would try for minutes."""
    if find_spec("ray") is None:
        raise InputError("--ray needs Ray, which is not installed: pip install 'kernelproof[ray]'")
    if address in (LOCAL, "auto"):
        return
    try:
        socket.create_connection(_host_and_port(address), _CONNECT_SECONDS).close()
    except (OSError, UnicodeError) as error:
        raise InputError(f"no Ray cluster answers at {address}: {error}") from None


def import_ray(loopback: bool) -> Any:
    """Imports Ray, after setting the variables that it reads then and that its processes inherit."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if not loopback:
        return __import__("ray")
    # Despite its name this holds on Linux too. Without it Ray turns 127.0.0.1 into the machine's outward
    # address, and listens on every interface.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    import ray
    from ray._private.node import Node

    if not hasattr(Node, "start_api_server") or not _is_loopback(ray.util.get_node_ip_address()):
        raise InputError(f"Ray {ray.__version__} cannot be kept to this machine; give a cluster's address")
    # With the dashboard and usage statistics both off, Ray still starts the dashboard's process, which asks
    # cloud metadata servers where it is. No option prevents that, and a campaign needs nothing else of it.
    Node.start_api_server = lambda *arguments, **options: None
    return ray


def connect(address: str, wants_gpus: bool) -> Any:
    """Joins or starts a cluster, and gives the `ray` module."""
    local = address == LOCAL
    ray = import_ray(local or (address != "auto" and _is_loopback(_host_and_port(address)[0])))
    own = {
        "include_dashboard": False,
        "object_store_memory": _OBJECT_STORE_BYTES,
        "resources": {"TPU": 0},  # on finding one, Ray would ask the cloud about it
    }
    if local and wants_gpus:
        own["num_gpus"] = _count_gpus() or None  # a program may use a GPU that only Ray sees
    try:
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR, **(own if local else {}))
    except Exception as error:
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise InputError(f"cannot {'start Ray' if local else f'join Ray at {address}'}: {cause}") from None
    return ray


def keep_to_own_gpu() -> None:
    """Narrows a worker's list of HIP devices. Without amdsmi Ray sets CUDA's, which HIP's overrides."""
    import ray

    visible = os.environ.get("HIP_VISIBLE_DEVICES", "").split(",")
    if len(visible) > 1:
        from ray._private.worker import global_worker

        own = str(ray.get_gpu_ids()[0])  # a position, unless Ray was started with a list of CUDA's
        is_position = global_worker.original_visible_accelerator_ids.get("GPU") is None
        os.environ["HIP_VISIBLE_DEVICES"] = visible[int(own)] if is_position else own


def _count_gpus() -> int:
    """Gives torch's count of GPUs, since Ray counts AMD's GPUs only where amdsmi is installed."""
    code = "import torch; print(torch.cuda.device_count())"
    done = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True)
    if done.returncode:
        raise InputError(f"torch cannot count this machine's GPUs: {done.stderr.strip()[-300:]}")
    return int(done.stdout.split()[-1])


def _host_and_port(address: str) -> tuple[str, int]:
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        if parts.hostname and parts.port and parts.scheme in ("", "ray"):
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise InputError(f"--ray takes local, auto, HOST:PORT or ray://HOST:PORT, not {address!r}")


def _is_loopback(host: str) -> bool:
    return host in ("localhost", "127.0.0.1", "::1")
