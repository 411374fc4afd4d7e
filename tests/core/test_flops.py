"""The custom ops as dispatch modes see them: `FlopCounterMode`, and a selective checkpoint's policy."""

from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import anyattn
from anyattn.sparse import TileGrid, adaptive_attention, video_sparse_attention
from support import watch

SHAPES = (2, 4, 128, 32), (2, 4, 256, 32), (2, 4, 256, 16)
DENSE = sdpa_flop_count(*SHAPES)


def counted(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


@pytest.mark.parametrize("function", [anyattn.attention, anyattn.qat_attention])
def test_both_passes_count_as_torchs_fused_kernels_do(function):
    query, key, value = (torch.randn(shape, requires_grad=True) for shape in SHAPES)
    assert counted(lambda: function(query, key[:, :2], value[:, :2], **grouped(function))) == DENSE
    backward = sdpa_backward_flop_count((2, 4, 128, 16), *SHAPES)
    assert counted(lambda: function(query, key, value).sum().backward()) == DENSE + backward


def grouped(function):
    return {"enable_gqa": True} if function is anyattn.attention else {}


def test_the_patch_leaves_the_count_of_a_forward_pass_alone():
    tensors = [torch.randn(shape) for shape in SHAPES]
    with sdpa_kernel(SDPBackend.MATH):
        want = counted(lambda: torch.nn.functional.scaled_dot_product_attention(*tensors))
    with anyattn.patch(), torch.inference_mode():
        assert counted(lambda: torch.nn.functional.scaled_dot_product_attention(*tensors)) == want


def test_packed_sequences_and_blocks_count_what_they_compute():
    tensors = [torch.randn(shape) for shape in SHAPES]
    blocks = anyattn.Blocks.from_mask(torch.eye(2, 4, dtype=torch.bool))
    assert counted(lambda: anyattn.attention(*tensors, blocks=blocks)) == DENSE // 4
    packed, offsets = torch.randn(30, 4, 32), torch.tensor([0, 10, 30])
    count = counted(lambda: anyattn.varlen_attention(packed, packed, packed, offsets, offsets, 20, 20))
    assert count == 4 * 4 * 32 * (10**2 + 20**2)


def test_the_sparse_calls():
    x = torch.randn(1, 2, 256, 32)
    dense = sdpa_flop_count(*[x.shape] * 3)
    assert counted(lambda: video_sparse_attention(x, x, x, TileGrid((4, 8, 8)), sparsity=0.5)) == dense // 2
    assert counted(lambda: adaptive_attention(x, x, x)) == dense


@pytest.mark.slow
def test_a_counter_that_was_made_before_the_first_use():
    process = watch.fresh_python("""
import anyattn, torch
from torch.utils.flop_counter import FlopCounterMode
x = torch.ones(1, 1, 4, 8)
with FlopCounterMode(display=False) as counter:
    anyattn.attention(x, x, x)
print(counter.get_total_flops())
""")
    assert process.stdout.split() == ["512"], process.stderr


@pytest.mark.parametrize(("saves", "runs"), [(True, 1), (False, 2)])
def test_a_selective_checkpoint_saves_the_op_that_its_policy_names(saves, runs):
    x, attention = torch.randn(1, 2, 16, 8, requires_grad=True), anyattn.attention
    policy = partial(create_selective_checkpoint_contexts, [torch.ops.anyattn.attention_v1.default] * saves)
    with watch.routes() as seen:
        checkpoint(lambda x: attention(x, x, x).sin(), x, use_reentrant=False, context_fn=policy).sum().backward()
    assert len(seen.ran) == runs
    torch.testing.assert_close(x.grad, torch.autograd.grad(attention(x, x, x).sin().sum(), x)[0])
