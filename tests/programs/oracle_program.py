"""A program for any operation, which answers with the oracle. An argument before the files plants a fault."""

import json
import os
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import deserialize, safe_open

from kernelproof import oracles

DTYPES = {"F32": "f4", "F16": "f2", "BF16": ml_dtypes.bfloat16, "I32": "i4", "I64": "i8", "BOOL": "?"}
# The results that are no FP8 codes. Here int8 marks them.
BYTES = {"mxfp4": (0, 1), "mxfp8": (1,), "nvfp4": (0,)}
FP8 = {"e4m3": "F8_E4M3", "e4m3fnuz": "F8_E4M3FNUZ"}


def answer(path):
    with safe_open(path, "np") as file:
        metadata = file.metadata()
    entries = dict(deserialize(path.read_bytes()))
    if any(entry["dtype"] == "F8_E5M2" for entry in entries.values()):
        print("E5M2 is refused", file=sys.stderr)
        sys.exit(65)
    assert all(each["dtype"] in (*DTYPES, "U8", FP8[metadata["format"]]) for each in entries.values())
    operands = {
        name: np.frombuffer(entries[name]["data"], DTYPES.get(entries[name]["dtype"], "u1"))
        .reshape(entries[name]["shape"])
        .copy()
        for name in metadata["operands"].split(",")
    }
    function = getattr(oracles, metadata["operation"].removeprefix("e4m3_"))
    keywords = {} if metadata["format"] == "e4m3" else {"fmt": metadata["format"]}
    result = function(*(each if each.ndim else each.item() for each in operands.values()), **keywords)
    if metadata["in_place"]:
        return operands, metadata
    results = result if isinstance(result, tuple) else [result]
    as_bytes = BYTES.get(metadata["operation"][-5:], ()) if len(results) > 1 else ()
    return {f"out{i}": x.view("i1") if i in as_bytes else x for i, x in enumerate(results)}, metadata


def serialize(tensors, fmt):
    names = {np.dtype(dtype): name for name, dtype in DTYPES.items()} | {np.dtype("i1"): "U8"}
    header, data = {}, b""
    for name, tensor in tensors.items():
        offsets = [len(data), len(data) + tensor.nbytes]
        header[name] = {
            "dtype": names.get(tensor.dtype, FP8[fmt]),
            "shape": tensor.shape,
            "data_offsets": offsets,
        }
        data += tensor.tobytes()
    text = json.dumps(header).encode()
    return struct.pack("<Q", len(text)) + text + data


def main(*arguments):
    *options, source, target = arguments
    fault, memory = options[0] if options else None, Path(options[-1]) if len(options) > 1 else None
    if fault in ("leaves-children", "hangs"):
        children = [subprocess.Popen(["sleep", "600"], start_new_session=own) for own in (False, True)]
        memory.with_suffix(".new").write_text(json.dumps([os.getpid(), *(child.pid for child in children)]))
        memory.with_suffix(".new").rename(memory)
    match fault:
        case "hangs":
            time.sleep(600)
        case "segfaults":
            os.kill(os.getpid(), signal.SIGSEGV)
        case "refuses" | "has-no-gpu":
            print(f"nothing doing with {source}", file=sys.stderr)
            sys.exit(65 if fault == "refuses" else 77)
        case "writes-nothing":
            return
        case "writes-a-pipe":
            return os.mkfifo(target)
        case "writes-once" if memory.exists():
            return
    tensors, metadata = answer(Path(source))
    name, first = next(iter(tensors.items()))
    match fault:
        case "flattens":
            tensors[name] = first.reshape(-1)
        case "widens":
            tensors[name] = first.astype("f4")
        case "misnames":
            tensors = {"result": first}
        case "changes-an-input":
            tensors[name] = first + first
        case "drops-a-cache":
            del tensors["v_cache"]
        case "varies":  # in the sign of a sum that is zero, which each call alone may choose
            with memory.open("ab") as file:
                file.write(b".")
            tensors[name][0, -1] = -0.0 if memory.stat().st_size == 4 else 0.0
    content = serialize(tensors, metadata["format"])
    if fault in ("caches", "writes-once"):
        content = memory.read_bytes() if memory.exists() else content
        memory.write_bytes(content)
    Path(target).write_bytes(content[:-1] if fault == "truncates" else content)
    if fault == "exits":
        sys.exit("\n".join(["noise"] * 100_000 + ["out of widgets"]))


if __name__ == "__main__":
    main(*sys.argv[1:])
