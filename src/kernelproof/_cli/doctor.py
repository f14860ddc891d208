"""kernelproof doctor"""

import platform
from typing import TYPE_CHECKING

from kernelproof._errors import InputError

from . import options

if TYPE_CHECKING:
    from kernelproof._execution.worker_executor import WorkerExecutor
    from kernelproof._model.contract import Contract
    from kernelproof._model.environment import Environment


def doctor(device: options.Device = None) -> None:
    """Show what this machine can check, and why not the rest. Kernels are loaded, not judged."""
    from kernelproof._execution.worker_executor import WorkerExecutor
    from kernelproof._results.terminal import printable
    from kernelproof._running.options import DEFAULT_TIMEOUT
    from kernelproof._running.selection import select
    from kernelproof._schema.project import Project
    from kernelproof.kernels._registry import BUILTINS

    pairs = select([], list(BUILTINS), Project()).pairs
    workers = {kernel: WorkerExecutor(kernel, device, DEFAULT_TIMEOUT) for kernel in BUILTINS}
    environments: list[Environment] = []
    lines = []
    try:
        for kernel, worker in workers.items():
            by_obstacle: dict[str, list[str]] = {}
            for contract in (contract for contract, kernels in pairs if kernel in kernels):
                by_obstacle.setdefault(_obstacle(worker, contract, environments), []).append(contract.name)
            lines += ["", f"{kernel}: {BUILTINS[kernel].summary}"]
            lines += ["  runs only when it is named"] if BUILTINS[kernel].only_when_named else []
            for obstacle, names in sorted(by_obstacle.items()):
                lines.append(f"  {'cannot' if obstacle else 'can'} check {', '.join(names)}")
                lines += [f"    {obstacle}"] if obstacle else []
    finally:
        for worker in workers.values():
            worker.close()
    print(printable("\n".join([*_machine(environments), *lines])))


def _obstacle(worker: "WorkerExecutor", contract: "Contract", environments: "list[Environment]") -> str:
    """Says why the kernel does not load. If it does, this gives nothing and adds its environment."""
    from kernelproof._running.selection import request_of
    from kernelproof.kernels._registry import Broken, Unavailable

    try:
        environments.append(worker.load(request_of(contract)))
    except Unavailable as reason:
        return str(reason)
    except Broken as error:
        return f"error: {error}"
    except InputError as error:
        if worker.running:  # it answered, so the device is at fault and not the kernel
            raise
        return str(error)
    return ""


def _machine(environments: "list[Environment]") -> list[str]:
    from kernelproof._schema.project import current_project

    facts = {"machine": platform.platform()}
    for each in environments:
        facts |= {"device": _device(each), **each.versions}
    facts |= {"emulator": _emulator(), "HIP compiler": _hip_compiler(), "flydsl": _flydsl()}
    project = current_project()
    facts |= {"project": str(project.file)} if project.file else {}
    facts["default bank"] = project.bank or _default_bank()
    width = max(map(len, facts))
    return [f"{name:{width}}  {value}" for name, value in facts.items()]


def _device(environment: "Environment") -> str:
    if environment.device == "cpu":
        return f"cpu: {platform.machine()} CPU; GPU kernels are emulated as gfx950, or for FNUZ as gfx942"
    named = environment.architecture in environment.device_name if environment.architecture else True
    return f"{environment.device}: {environment.device_name}" + (
        "" if named else f" ({environment.architecture})"
    )


def _emulator() -> str:
    from kernelproof.kernels._aiter.target import require_disassembler
    from kernelproof.kernels._registry import Unavailable

    try:
        require_disassembler()
    except Unavailable as reason:
        return f"gfx950 and gfx942, for Triton kernels alone; {reason}"
    return "gfx950 and gfx942, for Triton and FlyDSL kernels and any code object"


def _hip_compiler() -> str:
    from kernelproof.kernels._aiter import hip_compiler
    from kernelproof.kernels._registry import Unavailable

    try:
        return "{}, version {}, for emulated devices".format(*hip_compiler.find())
    except Unavailable as reason:
        return str(reason)


def _flydsl() -> str:
    from kernelproof.kernels._aiter.flydsl_release import NEEDED, installed

    if (version := installed()) == NEEDED:
        return version
    return f"{version or 'not installed'}; AITER's Kimi-K3 kernels need {NEEDED}"


def _default_bank() -> str:
    from huggingface_hub import try_to_load_from_cache

    from kernelproof.fixtures._locate import DEFAULT_BANK

    files = ("config.json", "model.safetensors")
    if all(isinstance(try_to_load_from_cache(DEFAULT_BANK, name), str) for name in files):
        return f"{DEFAULT_BANK} is cached"
    return f"{DEFAULT_BANK} is not cached: a check downloads it, or offline uses synthetic weights"
