import pytest
import torch

from kernelproof.kernels._triton.floor import read_only


def test_every_word_of_every_tensor_is_read_once(device):
    scale = torch.arange(1, 38, dtype=torch.int32, device=device)
    weight = torch.arange(1, 20_001, dtype=torch.int32, device=device)
    checksums = read_only(scale.view(torch.float32), weight.view(torch.float8_e4m3fn).view(100, -1))
    assert checksums.sum() == scale.sum() + weight.sum()


@pytest.mark.parametrize("part", [slice(0, 6), slice(1, 5), slice(0, 8, 2)], ids=["size", "offset", "stride"])
def test_anything_but_whole_words_is_refused(device, part):
    with pytest.raises(ValueError, match="32-bit words"):
        read_only(torch.zeros(8, dtype=torch.uint8, device=device)[part])
