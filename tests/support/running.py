"""Running contracts from tests: in this process for speed, or as a user does."""

import fnmatch
import json
import subprocess
import sys
from itertools import islice
from pathlib import Path

from kernelproof._execution.backends import in_this_process
from kernelproof._execution.local_executor import LocalExecutor
from kernelproof._model.contract import Contract
from kernelproof._running.cases import plan
from kernelproof._running.options import Options
from kernelproof._running.prepared import PreparedCase
from kernelproof._running.runner import Runner
from kernelproof._running.selection import request_of
from kernelproof._schema.load import load_contract

ROOT = Path(__file__).resolve().parents[2]
_KIMI = "{ m = 1, n = 204, k = 448 }"
_LATENT = "{ lengths = [1, 20, 130], queries = [1, 2, 3], heads = 4, head_size = 128, block_size = 16 }"
_ROUTER = "{ m = 33, experts = 257, top_k = 6 }"
SMALL_SHAPES = {
    "e4m3_encode": '{ size = [67, 131], dtype = "f32" }',
    "e4m3_decode": "{ size = [19, 33] }",
    "prepack_row": "{ n = 77, k = 203 }",
    "prepack_group64": "{ n = 77, k = 192 }",
    "gemm_row": "{ m = 3, n = 131, k = 203 }",
    "gemm_group64": "{ m = 3, n = 131, k = 192 }",
    "kda_input": _KIMI,
    "latent_tail_bf16": _KIMI,
    "latent_tail_fp8": _KIMI,
    "mla_gate": _KIMI,
    "kv_store": '{ tokens = 19, kv_heads = 2, head_size = 40, block_size = 7, dtype = "f32" }',
    "kv_read": "{ lengths = [1, 37], queries = [1, 5], heads = 4, kv_heads = 2, head_size = 16, "
    'block_size = 8, dtype = "f32" }',
    **dict.fromkeys(("mla_store", "mla_store_fp8"), "{ tokens = 19, head_size = 128, block_size = 7 }"),
    **dict.fromkeys(("mla_decode", "mla_decode_fp8", "mla_decode_fp8_q"), _LATENT),
    **dict.fromkeys(("gemm_mxfp4", "gemm_nvfp4"), "{ m = 5, n = 131, k = 288 }"),
    "attention": "{ lengths = [3, 130], queries = [1, 100], heads = 4, kv_heads = 2, head_size = 16, "
    'window = 48, sinks = true, dtype = "bf16" }',
    "gemm_w8a8": "{ m = 3, n = 131, k = 203 }",
    "gemm_w8a8_block": "{ m = 3, n = 131, k = 256 }",
    **dict.fromkeys(("quantize_mxfp4", "quantize_mxfp8", "quantize_nvfp4"), "{ m = 33, k = 288 }"),
    "quantize_group128_ue8m0": "{ m = 33, k = 640 }",
    **dict.fromkeys(("moe_routing", "moe_routing_softmax", "moe_routing_gpt_oss"), _ROUTER),
    **dict.fromkeys(("moe_mxfp4", "moe_mxfp4_gpt_oss"), "{ m = 37, k = 96, n = 64, experts = 3, top_k = 2 }"),
    "quantize_token": "{ m = 33, k = 203 }",
    "quantize_group128": "{ m = 33, k = 256 }",
    "quantize_tensor": "{ m = 33, k = 203 }",
    **{
        f"{add}rms_norm{kind}": f"{{ m = 12, k = {k} }}"
        for add in ("", "add_")
        for kind, k in {
            "": 331,
            "_fp8_token": 331,
            "_fp8_group128": 384,
            "_mxfp4": 352,
            "_mxfp8": 352,
        }.items()
    },
}


def small_contract(folder, parent, keys="", shapes=None):
    """The path of a built-in contract narrowed to a small shape, where the format's error is noisy."""
    path = folder / f"small_{parent}.toml"
    noisy = parent in ("kda_input", "latent_tail_fp8") and "[quantization]" not in keys
    wider = "\n[quantization]\nmax_rrmse = 0.06\nmin_cosine = 0.99\n" if noisy else ""
    keys = keys if "sweep" in keys else f"sweep = false\n{keys}"
    path.write_text(f'extends = "{parent}"\nshapes = [{shapes or SMALL_SHAPES[parent]}]\n{keys}{wider}')
    return str(path)


def run_here(contract, kernel, **options):
    """The result of a function on a contract, through the runner but without a worker."""
    with Runner(
        Options(**{"bank": "synthetic", "device": "cpu", "cases": 2} | options),
        in_this_process({"kernel": kernel}),
    ) as runner:
        contract = contract if isinstance(contract, Contract) else load_contract(contract)
        (result,) = runner.run(contract, ["kernel"])
    return result


def failing_cases(source, kernel, pattern, first_only=False):
    """The ids of the probes that match the pattern and that the kernel fails."""
    contract, executor = load_contract(source), LocalExecutor(kernel, "cpu")
    executor.load(request_of(contract))
    cases = [case for case in plan(contract, 0, 0) if fnmatch.fnmatch(case.id, pattern)]
    assert cases
    failed = (c.id for c in cases if PreparedCase.of(contract, c, None).run(executor)[0][0].verdict == "fail")
    return list(islice(failed, 1 if first_only else None))


def checks(result):
    return {finding.check for case in result.cases for finding in case.findings}


def messages(result):
    return "\n".join(finding.message for case in result.cases for finding in case.findings)


def kernelproof(*arguments, cwd, env=None):
    command = [sys.executable, "-m", "kernelproof", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=600)


def read_strict_json(path):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    return json.loads(Path(path).read_text(), parse_constant=refuse)
