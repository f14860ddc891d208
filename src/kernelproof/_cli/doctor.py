"""kernelproof doctor"""

import platform
from typing import TYPE_CHECKING

from kernelproof._errors import InputError

from . import options

if TYPE_CHECKING:
    from kernelproof._execution.messages import Environment
    from kernelproof._execution.worker_executor import WorkerExecutor
    from kernelproof._schema.contract import Contract


def doctor(device: options.Device = None) -> None:
    """Show what this machine can check, and why not the rest. Kernels are loaded, not judged."""
    from kernelproof._execution.worker_executor import WorkerExecutor
    from kernelproof._results.terminal import printable
    from kernelproof._running.runner import DEFAULT_TIMEOUT
    from kernelproof._running.selection import select
    from kernelproof._schema.project import Project
    from kernelproof.kernels._registry import BUILTINS

    pairs = select([], [], Project()).pairs
    workers = {kernel: WorkerExecutor(kernel, device, DEFAULT_TIMEOUT) for kernel in BUILTINS}
    environments: list[Environment] = []
    lines = []
    try:
        for kernel, worker in workers.items():
            by_obstacle: dict[str, list[str]] = {}
            for contract in (contract for contract, kernels in pairs if kernel in kernels):
                by_obstacle.setdefault(_obstacle(worker, contract, environments), []).append(contract.name)
            lines += ["", f"{kernel}: {BUILTINS[kernel].summary}"]
            for obstacle, names in sorted(by_obstacle.items()):
                lines.append(f"  {'cannot' if obstacle else 'can'} check {', '.join(names)}")
                lines += [f"    {obstacle}"] if obstacle else []
    finally:
        for worker in workers.values():
            worker.close()
    print(printable("\n".join([*_machine(environments), *lines])))


def _obstacle(worker: "WorkerExecutor", contract: "Contract", environments: "list[Environment]") -> str:
    """Why the kernel does not load. If it does, nothing, and its environment is added."""
    from kernelproof._running.selection import request_of
    from kernelproof.kernels._registry import Unavailable

    try:
        environments.append(worker.load(request_of(contract)))
    except Unavailable as reason:
        return str(reason)
    except InputError as error:
        if worker.running:  # it answered, so the device is at fault and not the kernel
            raise
        return str(error)
    return ""


def _machine(environments: "list[Environment]") -> list[str]:
    from kernelproof._schema.project import current_project

    facts = {"machine": platform.platform()}
    for each in environments:
        kind = each.architecture or "no GPU in use, so Triton is interpreted and large shapes are skipped"
        facts |= {"device": f"{each.device}: {each.device_name} ({kind})", **each.versions}
    project = current_project()
    facts |= {"project": str(project.file)} if project.file else {}
    facts["default bank"] = project.bank or _default_bank()
    width = max(map(len, facts))
    return [f"{name:{width}}  {value}" for name, value in facts.items()]


def _default_bank() -> str:
    from huggingface_hub import try_to_load_from_cache

    from kernelproof.fixtures._locate import DEFAULT_BANK

    files = ("config.json", "model.safetensors")
    if all(isinstance(try_to_load_from_cache(DEFAULT_BANK, name), str) for name in files):
        return f"{DEFAULT_BANK} is cached"
    return f"{DEFAULT_BANK} is not cached: a check downloads it, or offline uses synthetic weights"
