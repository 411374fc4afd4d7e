"""Quantization-aware training for fp4. Each pass rounds Q, K and V to NVFP4, held in bf16, and runs the exact loops.

Those loops are compiled with the recipe, so they also add the key bias and round P.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from anyattn._routes.cuda import backward, config
from anyattn._routes.cuda.arrays import QKV, Array, View, gradient_layout
from anyattn._routes.cuda.autograd import dense, laid_out
from anyattn._routes.cuda.builder import PlanBuilder
from anyattn._routes.cuda.formats import FASTVIDEO_BLOCK_N, FP4_BLOCK_N, ceil_div, qat_formats
from anyattn._routes.cuda.forward import main_loop
from anyattn._routes.cuda.loop import Loop
from anyattn._routes.cuda.plan import LoadedPlan, Plan
from anyattn._routes.cuda.steps.block_lists import list_tiles
from anyattn._routes.cuda.steps.quantize import Quantized, quantize
from anyattn._spec.archs import Card
from anyattn._spec.call import Call, Layout, QatPasses, Tensors


def qat_plans(call: Call, card: Card, route: str) -> tuple[Plan, Plan]:
    """The forward and the backward pass."""
    variant = replace(
        config.variant_for(_rounded(call), card, route, "exact"),
        output=qat_formats(call).input,
        wide_stores=call.head_dim_v % 4 == 0 and call.output.strides[3] == 1,
    )
    forward = PlanBuilder.start(call, card, "output", "out_unrounded", "lse")
    forward.in_slices(lambda b: _forward(b, variant), cut_groups=False)
    lse = Layout.dense((2, *call.output.shape[:3]), torch.float32)
    gradients = PlanBuilder.start(call, card, *backward.SLOTS)
    gradients.in_slices(lambda b: _backward(b, variant), cut_groups=False)
    return (
        forward.finish(call.output, _rounded(call).output, lse),
        gradients.finish(*map(gradient_layout, (call.query, call.key, call.value))),
    )


def qat_passes(call: Call, forward: LoadedPlan, launch_backward: LoadedPlan) -> QatPasses:
    layouts, output_layout = (call.query, call.key, call.value), _rounded(call).output

    def run_backward(
        tensors: Tensors, out_unrounded: torch.Tensor, lse: torch.Tensor, grad_output: torch.Tensor
    ) -> list[torch.Tensor]:
        inputs = (*map(laid_out, tensors[:3], layouts), *tensors[3:])
        results = (laid_out(out_unrounded, output_layout), dense(lse))
        return list(launch_backward((*inputs, *results, laid_out(grad_output.bfloat16(), output_layout), None)))

    return QatPasses(forward, run_backward)


def _rounded(call: Call) -> Call:
    """The call that the loops see: dense bf16, with a K and V head for each query head."""
    head_dim = qat_formats(call).head_dim
    shapes = ((call.queries, head_dim), (call.keys, head_dim), (call.keys, call.head_dim_v))
    query, key, value = (Layout.dense((call.batch, call.heads, *shape), torch.bfloat16) for shape in shapes)
    # The Hadamard rotation of nvfp4-v1 is not normalized, so it makes QK `head_dim` times as large.
    scale = call.scale if call.recipe == "fastvideo" else call.scale / head_dim
    return replace(call, query=query, key=key, value=value, scale=scale, return_lse=True)


def _round_operands(b: PlanBuilder, variant: config.Variant) -> tuple[Quantized, PlanBuilder]:
    """Also gives the builder for the loops, which adds to the same plan."""
    _, visible_keys = list_tiles(b, Loop.of(b, variant), mark_visible=True)
    rounded = quantize(b, b.qkv(), qat_formats(b.call), FP4_BLOCK_N, visible_keys)
    return rounded, replace(b.ungrouped(), call=_rounded(b.call))


def _forward(b: PlanBuilder, variant: config.Variant) -> None:
    rounded, inner = _round_operands(b, variant)
    loop = Loop.of(inner, variant)
    main_loop(
        inner,
        loop,
        query=rounded.query,
        key=rounded.key,
        value=rounded.value,
        key_bias=rounded.key_bias,
        tile_lists=list_tiles(inner, loop).lists,
        out=b.view("output", b.call.output).array,
        out_unrounded=inner.view("out_unrounded", inner.call.output).array,
        lse=inner.per_query("lse"),
    )


def _backward(b: PlanBuilder, variant: config.Variant) -> None:
    call, formats, heads = b.call, qat_formats(b.call), (b.part.extent.batch, b.part.extent.heads)
    rounded, inner = _round_operands(b, variant)
    assert rounded.value is not None
    grad_query = b.scratch(*heads, call.queries, 2 * formats.head_dim, 2)
    grad_key = b.scratch(*heads, call.keys, 2 * formats.head_dim, 2)
    grad_value = b.scratch(*heads, call.keys, 2 * formats.head_dim_v, 2)
    if call.recipe == "fastvideo":
        running_max = b.scratch(*heads, ceil_div(call.keys, FASTVIDEO_BLOCK_N), 4 * call.queries, 4).transposed()
        arrays = backward.QatArrays(rounded.key_bias, running_max=running_max)
    else:
        arrays = backward.QatArrays(rounded.key_bias, grad_key_bias=b.scratch(*heads, call.keys, 4))

    seen = inner.call
    qkv = QKV(View(rounded.query, seen.query), View(rounded.key, seen.key), View(rounded.value, seen.value))
    backward.backward(inner, variant.route, qkv, grad_query, grad_key, grad_value, arrays)

    _postprocess(b, "query", grad_query, arrays.grad_key_bias)
    _postprocess(b, "key", grad_key, arrays.grad_key_bias, rounded.query_means)
    _postprocess(b, "value", grad_value, arrays.grad_key_bias)


def _postprocess(
    b: PlanBuilder, name: str, gradient: Array, grad_key_bias: Array | None, query_means: Array | None = None
) -> None:
    """From a rounded operand's gradient to the caller's: it undoes the rotation, and sums over a group of heads."""
    call, extent, formats = b.call, b.part.extent, qat_formats(b.call)
    layout: Layout = getattr(call, name)
    heads, (tokens, head_dim) = extent.heads if name == "query" else extent.key_heads, layout.shape[2:]
    padded = formats.head_dim_v if name == "value" else formats.head_dim
    program = config.program_for("prepare/qat_bwd_postprocess", 256, Input=formats.input, HEAD_DIM=padded)
    b.launch(
        program,
        extent.batch * heads * ceil_div(tokens, program.threads // 4),
        "QatBwdPostprocessParams",
        **{"from": gradient, "to": b.view(f"grad_{name}", gradient_layout(layout)).array},
        grad_key_bias=grad_key_bias,
        query_means=query_means,
        scale=call.scale,
        heads=heads,
        group=extent.heads // heads,
        tokens=tokens,
        head_dim=head_dim,
        rotated=name != "value" and call.recipe != "fastvideo",
    )
