"""`assert_matches` and `record` with tensors on a real GPU."""

import pytest
import torch

from kernelproof.testing import assert_matches
from support.recording import record, saved, write

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
triton = pytest.importorskip("triton")
tl = triton.language


@triton.jit
def _add_norm(x, residual, weight, out, width, counted, eps, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * width + columns, columns < width
    h = tl.load(x + at, inside, 0).to(tl.float32) + tl.load(residual + at, inside, 0).to(tl.float32)
    tl.store(residual + at, h, inside)
    scale = tl.rsqrt(tl.sum(tl.where(columns < counted, h * h, 0)) / width + eps)
    tl.store(out + at, h * scale * tl.load(weight + columns, inside).to(tl.float32), inside)


def add_norm(x, residual, weight, eps, short=0):
    out, width = torch.empty_like(x), x.shape[1]
    _add_norm[(len(x),)](x, residual, weight, out, width, width - short, eps, 1024)
    return out


def reference(x, residual, weight, eps):
    h = x.float() + residual.float()
    residual.copy_(h)
    return (h * torch.rsqrt(h.pow(2).mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def example(*shapes):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).bfloat16().cuda() for shape in shapes]


def test_a_triton_kernel_is_judged_on_the_gpu():
    args = (*example((8, 1000), (8, 1000), (1000,)), 1e-6)
    assert_matches(add_norm, reference, args)
    with pytest.raises(AssertionError, match="misses its last term"):
        assert_matches(lambda *args: add_norm(*args, short=1), reference, args)


def test_the_vendors_product_and_attention_pass():
    def attend(q, k, v):
        return ((q.float() @ k.float().mT / 8).softmax(-1) @ v.float()).to(q.dtype)

    def project(x, weight):
        return (x.float() @ weight.float().T).to(x.dtype)

    assert_matches(torch.nn.functional.scaled_dot_product_attention, attend, example(*[(1, 2, 70, 64)] * 3))
    assert_matches(torch.nn.functional.linear, project, example((16, 256), (64, 256)))


def test_recording_leaves_a_graph_alone(tmp_path):
    serve = """
        import torch
        from ops import f
        x, graph = torch.ones(3, device="cuda"), torch.cuda.CUDAGraph()
        f(torch.ones(2, device="cuda"))
        with torch.cuda.graph(graph):
            y = f(x)
        x += 1
        graph.replay()
        print(y.tolist())
    """
    write(tmp_path, ops="def f(x): return x * 2", serve=serve)
    assert "[4.0, 4.0, 4.0]" in record(tmp_path, "ops:f").stdout
    assert [call["x"].tolist() for call in saved(tmp_path)] == [[1, 1]]
