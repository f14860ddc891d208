"""Each torch function is followed: its float32 form passes for its bfloat16 form, and one 5% off fails."""

import pytest
import torch
import torch.nn.functional as F  # noqa: F401

from kernelproof.testing import assert_matches

ROWS = torch.tensor([2, 0, 1, 2])
EXPRESSIONS = """
F.softplus(x); F.mish(x); F.leaky_relu(x); F.gelu(x, approximate="tanh"); F.logsigmoid(x); F.glu(x)
F.log_softmax(x, 0); F.normalize(x); F.cross_entropy(x, ROWS, reduction="none", ignore_index=0)
F.group_norm(x.view(4, 4, 4), 2); F.pad(x, (1, 2), value=1.5); F.embedding(ROWS, x)
F.conv1d(x[None], y[:, None, :3], y[0, :4], groups=4, padding=2, dilation=2)
F.conv2d(x.view(1, 4, 4, 4), y.view(4, 4, 2, 2), stride=(1, 2), padding=(0, 1))
F.one_hot(x.argmax(-1), 16) * y; x.cumsum(0); x.abs().cumprod(-1); x.prod(0); x.min(0)[0]; x.std(-1)
x.norm(p=1, dim=1); x.sort(0)[0]; x.logsumexp(1); torch.lerp(x, y, 0.3); x @ y[0]; x.erfc()
torch.einsum("ab,cb,cd->ad", x, y, y); x.abs() ** 1.5; 10000 ** (x / 8); x % 0.5; x.fmod(0.5)
torch.frexp(x)[0]; torch.fmax(x, y); x.clamp(y - 1, y + 1); torch.where((x > 0) & (y < 0), x, 0)
x[ROWS, ROWS]; x[x > 0].sum(); x.take_along_dim(x.argsort(-1), -1); x.scatter(1, ROWS[:, None], y)
x.scatter_add(0, ROWS[:, None].expand(4, 16), y); x.index_add(0, ROWS, y, alpha=2); x.roll(1, 1)
x.masked_scatter(y > 0, y); x.repeat_interleave(ROWS, 0); x.unfold(1, 4, 2) * 2; x.tril()
torch.add(x, y, out=torch.empty_like(x)); x.clone().t_().mul_(2); x[:0].sum(0) + x[0]
x / x.abs().max().item(); x.to(torch.float8_e5m2).to(x.dtype)
F.scaled_dot_product_attention(x.view(1, 2, 2, 16), y[None, None], y[None, None], enable_gqa=True)
"""


@pytest.mark.parametrize("expression", EXPRESSIONS.strip().replace("\n", "; ").split("; "))
def test_a_function_is_followed(expression):
    reference = eval(f"lambda x, y: {expression}")
    args = torch.randn(2, 4, 16, generator=torch.Generator().manual_seed(0)).bfloat16().unbind()

    def judge(factor):
        def kernel(x, y):
            return (reference(x.float(), y.float()) * factor).bfloat16()

        assert_matches(kernel, reference, args, case="probe-example-seed0")

    judge(1)
    with pytest.raises(AssertionError, match="outside the envelope"):
        judge(1.05)
