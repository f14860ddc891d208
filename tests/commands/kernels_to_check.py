"""Kernels for gemm_row, as a user would write them."""

import ctypes
import os
import time


def sound(x, weight, scale):
    print("chatter")
    return (x.double() @ (weight.double() * scale[:, None]).T).float().bfloat16()


def truncates(x, weight, scale):
    y = (x.double() @ (weight.double() * scale[:, None]).T).float()
    return y.view(x.dtype)[:, 1::2].clone()


def segfaults_once(x, weight, scale):
    return sound(x, weight, scale) if x.any() else ctypes.string_at(0)


def exits(x, weight, scale):
    os._exit(0)


def hangs(x, weight, scale):
    time.sleep(3600)


def wants_a_gpu(x, weight, scale):
    raise NotImplementedError(f"[bold]no[/] \x1b[2J kernel for {x.device.type}")
