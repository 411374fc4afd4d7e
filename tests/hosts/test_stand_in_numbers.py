"""Numbers that reach the stand-ins as NumPy values or tensors."""

import pkgutil

import pytest
import torch
from torch.testing import assert_close

from support import standing_in
from support.standing_in import inputs, offsets

numpy = pytest.importorskip("numpy")

FLASH = {"softmax_scale": 0.5, "window_size": (3, 2), "softcap": 2.0, "causal": False}
PASS = {"dropout_p": 0.0, "softmax_scale": 0.5, "causal": False, "window_size_left": 3, "window_size_right": -1}
PASS |= {"softcap": 2.0, "alibi_slopes": None, "return_softmax": False}
QAT = {"causal": True, "sm_scale": 0.5, "IS_QAT": False}
SLIDING = {"window_size": [(1, 1, 1)], "text_length": 3, "seq_shape": "6x8x8"}
LONGEST = {"max_seqlen_q": 6, "max_seqlen_k": 8}


def packed():
    return [*(tensor[0] for tensor in inputs()), offsets(0, 3, 9), offsets(0, 5, 13)]


def cached():
    return [*inputs(2, 13), *inputs(2, 2)[1:]]


def tiled():
    return [*torch.randn(3, 1, 1, 128, 16), offsets(64, 60), offsets(64, 60)]


CASES = [
    ("flash_attn:flash_attn_func", inputs, {**FLASH, "dropout_p": 0.25}),
    ("flash_attn:flash_attn_varlen_func", packed, {**FLASH, **LONGEST}),
    ("flash_attn:flash_attn_with_kvcache", cached, {**FLASH, "cache_seqlens": 4}),
    ("flash_attn.flash_attn_interface:_flash_attn_forward", inputs, PASS),
    ("flash_attn_interface:flash_attn_func", inputs, FLASH),
    ("flash_attn_interface:flash_attn_varlen_func", packed, {**FLASH, **LONGEST}),
    ("flash_attn_interface:flash_attn_with_kvcache", cached, {**FLASH, "cache_seqlens": 4}),
    ("sageattention:sageattn", inputs, {"tensor_layout": "NHD", "sm_scale": 0.5, "window_size": (-1, -1)}),
    ("sageattention:sageattn_varlen", packed, {**LONGEST, "scale": 0.5, "dropout_p": 0.25}),
    ("xformers.ops:memory_efficient_attention", inputs, {"p": 0.25, "scale": 0.5}),
    ("fastvideo_kernel.triton_kernels.attn_qat_train:attention", lambda: inputs(9, 9), QAT),
    ("fastvideo_kernel:video_sparse_attn", tiled, {"topk": 1, "block_size": (4, 4, 4)}),
    ("fastvideo_kernel:sliding_tile_attention", lambda: torch.randn(3, 1, 1, 390, 16), SLIDING),
    ("fastvideo_kernel:build_vsa_metadata", list, {"dit_seq_shape": (4, 5, 6), "device": "cpu"}),
]


@pytest.fixture(autouse=True)
def _stand_ins():
    with standing_in.all_of_them():
        yield


@pytest.mark.parametrize("convert", [torch.tensor, numpy.array], ids=["tensor", "array"])
@pytest.mark.parametrize(("name", "tensors", "keywords"), CASES, ids=[case[0] for case in CASES])
def test_they_mean_what_pythons_numbers_mean(name, tensors, keywords, convert):
    def call(keywords):
        torch.manual_seed(0)
        return pkgutil.resolve_name(name)(*tensors(), **keywords)

    converted = {key: value if isinstance(value, str | None) else convert(value) for key, value in keywords.items()}
    assert_close(call(converted), call(keywords), rtol=0, atol=0)


def test_a_numpy_length_and_a_mask_with_tensors_for_sides():
    from flash_attn import flash_attn_with_kvcache
    from xformers.ops import fmha

    tensors = cached()
    assert_close(*(flash_attn_with_kvcache(*tensors, cache_seqlens=length) for length in (numpy.int32(4), 4)))
    with pytest.raises(TypeError, match=r"^cache_seqlens is"):
        flash_attn_with_kvcache(*tensors, cache_seqlens=numpy.array([4, 5]))
    masks = (fmha.attn_bias.LocalAttentionFromBottomRightMask(*sides) for sides in (offsets(3, 2), (3, 2)))
    assert_close(*(fmha.memory_efficient_attention(*tensors[:3], mask) for mask in masks))


def test_a_scale_that_is_being_learned_is_refused():
    from flash_attn import flash_attn_func

    with pytest.raises(ValueError, match=r"^softmax_scale needs a gradient"):
        flash_attn_func(*inputs(), softmax_scale=torch.tensor(0.5, requires_grad=True))
