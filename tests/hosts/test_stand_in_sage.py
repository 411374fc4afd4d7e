"""The SageAttention stand-ins."""

import math
import pkgutil
import re

import pytest
import torch

import anyattn
from support import reference, standing_in, targets, watch
from support.standing_in import assert_close, expected, inputs, offsets

DENSE = {
    "sageattention:sageattn": "fp8",
    "sageattention:sageattn_qk_int8_pv_fp16_triton": "int8",
    "sageattention:sageattn_qk_int8_pv_fp16_cuda": "int8",
    "sageattention:sageattn_qk_int8_pv_fp8_cuda": "fp8",
    "sageattention.core:sageattn_qk_int8_pv_fp8_cuda_sm90": "fp8",
    "sageattn3:sageattn3_blackwell": "fp4",
}


@pytest.fixture(autouse=True)
def _stand_ins():
    with standing_in.all_of_them():
        yield


@pytest.fixture
def sageattn():
    return pkgutil.resolve_name("sageattention:sageattn")


@pytest.mark.parametrize("name", DENSE)
def test_each_function_asks_for_its_precision_and_takes_hints(name):
    query, key, value = inputs(key_heads=2)
    hints = {"smooth_k": False, "smooth_v": True, "qk_quant_gran": "per_warp", "pv_accum_dtype": "fp16", "newer": 1}
    before = key.clone()
    with watch.routes() as seen:
        got = pkgutil.resolve_name(name)(
            *(tensor.transpose(1, 2) for tensor in (query, key, value)), is_causal=True, sm_scale=0.4, **hints
        )
    assert [call.precision for call in seen.ran] == [DENSE[name]]
    assert_close(got.transpose(1, 2), expected(query, key, value, is_causal=True, scale=0.4)[0])
    assert torch.equal(key, before)
    assert got.is_contiguous() or DENSE[name] != "fp4"


@pytest.mark.parametrize("name", DENSE)
@pytest.mark.parametrize("layout", ["HND", "NHD"])
def test_no_mask_is_dropped(name, layout):
    tensors = inputs()
    swap = (lambda tensor: tensor.transpose(1, 2)) if layout == "HND" else (lambda tensor: tensor)
    for mask in (torch.rand(2, 1, 9, 13) < 0.6, torch.randn(9, 13), torch.randn(4, 1, 13)):
        got = pkgutil.resolve_name(name)(*map(swap, tensors), attn_mask=mask, tensor_layout=layout)
        assert_close(swap(got), expected(*tensors, mask)[0])


@pytest.mark.parametrize("name", list(DENSE)[:-1])
def test_the_lse_has_heads_first_in_either_layout(name):
    tensors = inputs()
    got = pkgutil.resolve_name(name)(*tensors, "NHD", return_lse=True)
    for pair in zip(got, expected(*tensors), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("is_causal", [False, True])
def test_packed_sequences_with_and_without_a_mask(is_causal):
    from sageattention import sageattn_varlen

    tensors = [tensor[0] for tensor in inputs(key_heads=2)]
    packing = (offsets(0, 3, 3, 8), offsets(0, 5, 7, 11), 5, 5)
    with watch.routes() as seen:
        got = sageattn_varlen(*tensors, *packing, is_causal, 0.4)
    assert [call.precision for call in seen.ran] == ["int8"]
    keywords = {"is_causal": is_causal, "scale": 0.4, "enable_gqa": True}
    assert_close(got, reference.varlen_attention(*tensors, *packing, **keywords)[0])

    kept = torch.tensor([1, 1, 0, 0, 0, 1, 1, 1, 1, 1, 0, 1, 1], dtype=torch.bool)
    want = reference.varlen_attention(*tensors, *packing, key_lengths=offsets(2, 2, 3), **keywords)[0]
    for mask in (kept[None], torch.zeros(9, 13).masked_fill(~kept, -math.inf)):
        assert_close(sageattn_varlen(*tensors, *packing, is_causal, 0.4, attn_mask=mask), want)


@pytest.mark.parametrize("name", ["sageattn3:sageattn3_blackwell", "attn_qat_infer:sageattn_blackwell"])
@pytest.mark.parametrize(
    ("queries", "keys", "head_dim", "shift"),
    [
        *[(128, 384, 16, 256), (384, 128, 16, -256), (100, 228, 16, 128)],
        *[(100, 300, 16, 256), (10, 380, 16, 256), (300, 100, 16, -256), (380, 10, 16, -256)],
        *[(9, 13, 16, 0), (128, 384, 256, 0)],
    ],
)
def test_version_3_is_bottom_right_in_whole_tiles(name, queries, keys, head_dim, shift):
    tensors, mask = inputs(queries, keys, heads=1, head_dim=head_dim), torch.rand(queries, keys) < 0.8
    for given in (None, mask):
        got = pkgutil.resolve_name(name)(*(tensor.transpose(1, 2) for tensor in tensors), given, True)
        visible = (torch.ones_like(mask) if given is None else mask).tril(shift)
        assert_close(got.transpose(1, 2), expected(*tensors, visible)[0])


def test_torchs_keywords_are_honoured(sageattn):
    tensors = inputs()
    got = sageattn(*tensors, "NHD", scale=0.7, dropout_p=0.0, enable_gqa=False, causal=False, window_size=(-1, -1))
    assert_close(got, expected(*tensors, scale=0.7)[0])
    assert not sageattn(*tensors, "NHD", dropout_p=1.0).any()


@pytest.mark.parametrize(
    "keywords",
    [
        {"mask": torch.ones(9, 13)},
        {"causal": True},
        {"window_size": (4, 0)},
        {"scale": 0.1, "sm_scale": 0.2},
        {"tensor_layout": "BHND"},
    ],
    ids=lambda keywords: next(iter(keywords)),
)
def test_what_would_change_the_result_is_not_ignored(sageattn, keywords):
    with pytest.raises(ValueError, match=f"^{next(iter(keywords))} is"):
        sageattn(*inputs(), **{"tensor_layout": "NHD", **keywords})


def test_autocast_leaves_the_dtype(sageattn):
    tensors = inputs()
    with torch.autocast("cpu", torch.bfloat16):
        got = sageattn(*tensors, "NHD")
    assert_close(got, expected(*tensors)[0])


@pytest.mark.slow
@pytest.mark.parametrize("device", watch.DEVICES)
def test_it_compiles_into_one_graph(device):
    import sageattention

    def attend(query, key, value, mask):
        output, lse = sageattention.sageattn(query, key, value, "NHD", return_lse=True, attn_mask=mask, smooth_k=False)
        return output, lse, sageattention.sageattn_qk_int8_pv_fp16_cuda(query, key, value, "NHD", True, scale=0.5)

    compiled = torch.compile(attend, fullgraph=True, dynamic=True, backend="aot_eager")
    for queries in (9, 20):
        arguments = (*inputs(queries, head_dim=64, device=device), torch.randn(queries, 13, device=device))
        with watch.routes() as seen:
            got, want = compiled(*arguments), attend(*arguments)
        assert [call.precision for call in seen.ran] == ["fp8", "int8"] * 2
        true = (*expected(*arguments), expected(*arguments[:3], is_causal=True, scale=0.5)[0])
        for traced, eager, right in zip(got, want, true, strict=True):
            assert_close(eager, right)
            assert_close(traced, right)
            assert_close(traced, eager)


@targets.on([*targets.EMULATED_90.targets("fp8-bf16"), *targets.GPU_WGMMA.targets("fp8-bf16")])
def test_a_masked_call_runs_the_kernels(target, sageattn):
    tensors, mask = target.inputs(), target.chance(0.6, 2, 1, 150, 210)
    assert anyattn.explain(*tensors, mask, precision="fp8").route == "wgmma"
    got = sageattn(*tensors, attn_mask=mask)
    assert target.judge(got, *tensors, mask) > 0.01  # Rounding to 16 bits alone would be less.


@targets.on([*targets.EMULATED_80.targets("int8-bf16"), *targets.EMULATED_86.targets("int8-f16")])
def test_ampere_gets_16_bit_pv_as_in_the_original(target, sageattn):
    tensors = target.inputs(512, 512, batch=1, heads=1)
    with targets.chosen_at_any_size():
        assert anyattn.explain(*tensors, precision="fp8").precision == "int8"
        automatic = sageattn(*tensors)
    target.judge(automatic, *tensors)
    target.judge(sageattn(*tensors), *tensors)
    loops = [program.config for program in target.programs if program.name == "forward_mma"]
    assert [bool(re.search("ElementV = b?f16;", config)) for config in loops] == [True, True]


@targets.on([*targets.EMULATED_120.targets("fp4-bf16"), *targets.POSED_120.targets("fp4-bf16")])
def test_version_3_reaches_the_fp4_kernel(target):
    tensors, mask = target.inputs(512, 512, batch=1, heads=1), target.chance(0.6, 512, 512)
    with targets.chosen_at_any_size():
        got = pkgutil.resolve_name("sageattn3:sageattn3_blackwell")(*tensors, attn_mask=mask)
    target.judge_by_recipe(got, *tensors, mask)
