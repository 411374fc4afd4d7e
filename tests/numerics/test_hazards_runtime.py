"""Streams, threads, devices, CUDA graphs, and the time and memory of full-size calls."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support import limits
from support.targets import EVERY, FEW, GPU_AUTOMATIC, GPU_MMA, GPU_WGMMA, MAIN, POSED_86, gpu, gpu_kernels, on

MIB = 2**20


@on(MAIN, where=gpu)
def test_stream(target):
    inputs = target.inputs()
    late = [torch.full_like(x, math.nan) for x in inputs]
    target.attention(*late)  # a kernel's first use may synchronize
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)  # some 10 ms, so that a launch on another stream would read NaN
        for destination, source in zip(late, inputs, strict=True):
            destination.copy_(source)
        output = target.attention(*late)
    torch.cuda.synchronize()
    target.judge(output, *inputs)


@on(MAIN, where=gpu)
def test_stream_pairs_share_no_scratch_memory(target):
    both = [target.inputs(1500, 1500, heads=4) for _ in range(2)]
    expected = [target.attention(*inputs) for inputs in both]
    torch.cuda.synchronize()
    streams, outputs = [torch.cuda.Stream(), torch.cuda.Stream()], []
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(4_000_000)  # both queues fill, and then run side by side
    for index in (0, 1) * 4:
        with torch.cuda.stream(streams[index]):
            outputs.append(target.attention(*both[index]))
    torch.cuda.synchronize()
    for output, want in zip(outputs, expected * 4, strict=True):
        limits.assert_same_bits(output, want)


@on(MAIN)
def test_stream_of_a_new_thread(target):
    inputs = target.inputs()
    for _ in ("a new plan", "a plan from another thread"):
        with ThreadPoolExecutor(1) as thread:
            output = thread.submit(target.attention, *inputs).result()
        target.judge(output, *inputs)


@on(GPU_AUTOMATIC.targets("exact-f32", "fp8-bf16"))
def test_device_that_is_not_the_current_one(target):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two cards")
    inputs = [x.to("cuda:1") for x in target.inputs(4096, 4096, batch=1)]
    output = target.attention(*inputs)
    assert (output.device.index, torch.cuda.current_device()) == (1, 0)
    target.judge(output, *inputs)


def dense_call(target, turn):
    return target.inputs(), {"is_causal": True, "key_lengths": target.integers([[210, 60], [33, 200]][turn])}


def masked_call(target, turn):
    mask = target.chance(0.7, 2, 1, 150, 272)
    mask[..., [slice(128), slice(128, 256)][turn]] = False
    return target.inputs(150, 272), {"attn_mask": mask}


def packed_call(target, turn):
    lengths = [[20, 200, 80], [170, 0, 130]][turn]
    return (*target.packed_inputs(lengths, lengths[::-1])[:5], 200, 200), {}


def decoding_call(target, turn):
    keywords = {"key_lengths": target.integers([[100, 5000], [4321, 7]][turn]), "sinks": target.floats(turn, 5, 16)}
    return target.inputs(16, 5000, heads=16, key_heads=4), {"enable_gqa": True, **keywords}


@on(FEW, where=gpu)
@pytest.mark.parametrize("make", [dense_call, masked_call, packed_call, decoding_call])
def test_graphs(target, make):
    (arguments, keywords), (new_arguments, new_keywords) = make(target, 0), make(target, 1)
    call = target.varlen_attention if make is packed_call else target.attention
    call(*arguments, return_lse=True, **keywords)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output, lse = call(*arguments, return_lse=True, **keywords)
    graph.replay()
    target.judge((output, lse), *arguments, **keywords)

    for old, new in zip((*arguments, *keywords.values()), (*new_arguments, *new_keywords.values()), strict=True):
        if isinstance(old, torch.Tensor):
            old.copy_(new)
    graph.replay()
    target.judge((output, lse), *new_arguments, **new_keywords)


@on(EVERY, where=gpu_kernels)
def test_200000_tokens(target):
    inputs = target.inputs(200_000, 200_000, batch=1, heads=1)
    target.check(*inputs, is_causal=True, rows=target.spread_rows(200_000, 512))


def with_peak_memory(call):
    """The call's result, and the most that it had allocated at once."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = call()
    return result, torch.cuda.max_memory_allocated() - before


@on(
    [
        *GPU_WGMMA.targets("fp16-f32", "int8-f16", "fp8-bf16"),
        *GPU_MMA.targets("int8-f16"),
        *POSED_86.targets("fp8-bf16"),
    ]
)
def test_a_lossy_call_needs_its_output_and_512_mib(target, much_memory):
    inputs = target.inputs(75600, 75600, batch=1, heads=40, size=128)
    output, peak = with_peak_memory(lambda: target.attention(*inputs))
    scratch = peak - output.nbytes
    assert scratch <= 512 * MIB, f"{scratch / MIB:.1f} MiB beside the output, limit 512"
    # Heads go through in groups, so each one is looked at.
    rows = target.spread_rows(75600, 32)
    for heads in range(0, 40, 8):
        target.judge(*(x[:, heads : heads + 8] for x in (output, *inputs)), rows=rows)


@on(FEW, where=gpu_kernels)
@pytest.mark.parametrize("kind", ["padding", "bool", "additive", "window"])
def test_a_masked_call_allocates_nothing_of_queries_by_keys(target, kind):
    # Over so many keys a head's rows share much of their error, and fp4's lies close to its limit.
    tokens, heads = 16384, 8 if target.precision == "fp4" else 2
    inputs = target.inputs(tokens, tokens, batch=1, heads=heads)
    keywords = {
        "padding": lambda: {"attn_mask": (target.positions(tokens) < 15000).view(1, tokens), "is_causal": True},
        "bool": lambda: {"attn_mask": target.chance(0.5, 128, tokens).repeat(tokens // 128, 1)},
        "additive": lambda: {"attn_mask": target.randn(1, tokens).expand(1, heads, tokens, tokens)},
        "window": lambda: {"window": (1000, 24)},
    }[kind]()
    output, peak = with_peak_memory(lambda: target.attention(*inputs, **keywords))
    scratch, one_bit_a_score = peak - output.nbytes, tokens * tokens // 8
    assert scratch < one_bit_a_score, f"{scratch / MIB:.1f} MiB beside the output, limit {one_bit_a_score / MIB}"
    target.judge(output, *inputs, rows=target.spread_rows(tokens), **keywords)
