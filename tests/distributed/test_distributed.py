"""Ulysses and ring attention in real processes over gloo. `ranks.run` calls a function in each of them."""

import contextlib
import functools
import os
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import anyattn
from anyattn._core import head_shard
from anyattn.distributed import _ranks, _ring_passes, ring_attention, ulysses_attention
from anyattn.sparse import TileGrid, video_sparse_attention
from emulator import emulate
from support.limits import assert_same_bits
from support.processes import SECONDS, Processes, groups
from support.split_problems import Problem, assert_close, check_ring, check_ulysses, leaves, results_of
from support.watch import peak_bytes

METHODS = {"ulysses": ulysses_attention, "ring": ring_attention}
GROUPED = {"enable_gqa": True}
PROBLEMS = {
    "uneven": Problem(),
    "bf16": Problem(heads=5, dtype=torch.bfloat16),
    "an empty shard": Problem(weights=(1, 0, 1)),
    "all on one rank": Problem(weights=(0, 1, 0), dtype=torch.float16),
    "fewer tokens than ranks": Problem(queries=2, keys=2),
    "fewer heads than ranks": Problem(heads=1),
    "grouped": Problem(heads=8, key_heads=4, head_dim_v=24),
    "more keys": Problem(queries=37, keys=90),
    "fewer keys": Problem(queries=90, keys=37),
    "no keys": Problem(keys=0),
    "no queries": Problem(queries=0, keys=9),
}


@pytest.fixture(scope="module")
def ranks():
    processes = Processes(3)
    yield processes
    processes.stop()


def summed(tensor, group=None):
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group)
    return total


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("name", PROBLEMS)
def test_ulysses_has_the_bits_of_one_process(ranks, name, is_causal):
    ranks.run(check_ulysses, PROBLEMS[name], GROUPED | {"is_causal": is_causal, "scale": 0.3})


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("name", PROBLEMS)
def test_ring_equals_one_process(ranks, name, is_causal):
    ranks.run(check_ring, PROBLEMS[name], GROUPED | {"is_causal": is_causal, "scale": 0.3})


def few_key_heads(key_heads):
    problem = Problem(heads=6, key_heads=key_heads)
    # The copies of a key head add up their gradients in another order.
    check_ulysses(problem, GROUPED, same_bits=2)
    with mock.patch("anyattn.distributed._ulysses.attention", wraps=anyattn.attention) as attention:
        ulysses_attention(*map(problem.shard, problem.tensors()[:3]), **GROUPED)
    return attention.call_args.args[0].shape[1]


@pytest.mark.parametrize("key_heads", [1, 2])
def test_few_key_heads_leave_no_rank_idle(ranks, key_heads):
    assert ranks.run(few_key_heads, key_heads) == [2, 2, 2]


def tables(problem):
    heads, tokens = problem.heads, problem.queries
    tiles = -(-tokens // 64)
    # Equally long lists: on a CPU the torch route pads each to the longest of any head, which changes its rounding.
    lists = problem.random(9, heads, tiles, tiles).argsort()
    return {
        "mask by head": {"attn_mask": problem.random(9, heads, tokens, tokens) > 0},
        "mask for all": {"attn_mask": problem.random(9, problem.batch, 1, 1, tokens)},
        "slopes": {"alibi_slopes": problem.random(9, problem.batch, heads).abs(), "window": (20, 3)},
        "sinks": {"sinks": problem.random(9, heads), "softcap": 2.0, "key_lengths": torch.tensor([tokens, 30])},
        "blocks": {"blocks": anyattn.Blocks(lists, torch.full((heads, tiles), 2))},
    }


def with_tables(name):
    problem = Problem(queries=150)
    check_ulysses(problem, tables(problem)[name])


@pytest.mark.parametrize("name", tables(Problem()))
def test_ulysses_divides_tables_by_head(ranks, name):
    ranks.run(with_tables, name)


def replicated_tokens(heads):
    video, text = Problem(heads=heads), Problem(heads=heads, queries=7, keys=9)
    whole, sinks = [*video.tensors(), *text.tensors(10)], video.random(20, heads)
    for group in groups():
        count = dist.get_world_size(group)
        inputs = leaves([*whole[:3], *whole[4:7], sinks])
        joined = [torch.cat((inputs[slot], inputs[slot + 3]), 2) for slot in range(3)]
        output, lse = anyattn.attention(*joined, sinks=inputs[6], return_lse=True)
        # Each rank's loss has the replicated output, with a weight of its own.
        upstream = torch.cat((whole[3], whole[7] * sum(range(1, count + 1))), 2)
        wanted = torch.autograd.grad((output, lse), inputs, (upstream, upstream[..., 0]))

        own = leaves([*(video.shard(tensor, group) for tensor in whole[:3]), *whole[4:7], sinks])
        first, second = ulysses_attention(*own[:3], group=group, replicated=own[3:6], sinks=own[6], return_lse=True)
        for got, got_text, want in zip(first, second, (output, lse), strict=True):
            assert_same_bits(got, video.shard(want[:, :, : video.queries], group))
            assert_same_bits(got_text, want[:, :, video.queries :])
        upstream = (video.shard(whole[3], group), whole[7] * (dist.get_rank(group) + 1))
        found = torch.autograd.grad((*first, *second), own, [up for one in upstream for up in (one, one[..., 0])])
        for slot, (got, want) in enumerate(zip(found, wanted, strict=True)):
            pair = (got, video.shard(want, group)) if slot < 3 else (summed(got, group), want)
            assert_close(*pair, 1e-5)


@pytest.mark.parametrize("heads", [2, 4])
def test_replicated_tokens_and_the_lse(ranks, heads):
    ranks.run(replicated_tokens, heads)


def tolerances(method, keywords):
    """What this rank's calls ask for, under a setting of 0.1."""
    problem, module = Problem(), "_ulysses" if method == "ulysses" else "_ring_passes"
    if "replicated" in keywords:
        keywords = keywords | {"replicated": Problem(queries=7, keys=keywords["replicated"]).tensors()[:3]}
    with (
        anyattn.settings(tolerance=0.1),
        mock.patch(f"anyattn.distributed.{module}.attention", wraps=anyattn.attention) as attention,
    ):
        METHODS[method](*map(problem.shard, problem.tensors()[:3]), **keywords)
    return attention.call_args.kwargs.get("tolerance"), attention.call_args.kwargs.get("dense_tokens")


@pytest.mark.parametrize(
    ("method", "keywords", "want"),
    [
        ("ulysses", {"tolerance": 0.05, "dense_tokens": (90, 101)}, (0.05, (90, 101))),
        ("ulysses", {"replicated": 7}, (None, [(101, 108)])),
        ("ulysses", {"replicated": 9, "dense_tokens": (0, 3)}, (None, [(0, 3), (101, 108), (101, 110)])),
        ("ulysses", {"replicated": 7, "precision": "exact"}, (None, None)),
        ("ring", {}, (0.1, None)),
        ("ring", {"precision": "exact"}, (0, None)),
    ],
    ids=str,
)
def test_the_tolerance_and_the_replicated_tokens_reach_the_local_attention(ranks, method, keywords, want):
    assert ranks.run(tolerances, method, keywords) == [want] * 3


def video_sparse():
    problem, grid = Problem(heads=4, key_heads=2, queries=5 * 6 * 9, batch=1), TileGrid((5, 6, 9))
    tensors = problem.tensors()
    gate, upstream = problem.random(9, *tensors[3].shape), tensors[3]
    inputs = leaves([*tensors[:3], gate])
    output = video_sparse_attention(*inputs[:3], grid, sparsity=0.7, gate=inputs[3])
    wanted = [output, *torch.autograd.grad(output, inputs, upstream)]
    for group in groups():
        own = leaves([problem.shard(tensor, group) for tensor in inputs])
        got = ulysses_attention(
            *own[:3], group=group, attend=video_sparse_attention, grid=grid, sparsity=0.7, gate=own[3]
        )
        found = [got, *torch.autograd.grad(got, own, problem.shard(upstream, group))]
        for got, want in zip(found, wanted, strict=True):
            assert_same_bits(got, problem.shard(want, group))


def test_ulysses_runs_video_sparse_attention_with_its_gate(ranks):
    ranks.run(video_sparse)


def parameter_of_attend():
    problem, factor = Problem(heads=2), torch.tensor(2.0, requires_grad=True)
    tensors = problem.tensors()
    output = ulysses_attention(*map(problem.shard, tensors[:3]), attend=lambda query, key, value: factor * value)
    output.backward(problem.shard(tensors[3]))
    assert_close(summed(torch.zeros(()) if factor.grad is None else factor.grad), (tensors[2] * tensors[3]).sum(), 1e-4)


def test_a_rank_without_heads_joins_the_backward_pass_of_attend(ranks):
    ranks.run(parameter_of_attend)


def automatic_route():
    with emulate("9.0"):
        for queries in range(64, 4096, 64):
            problem = Problem(heads=3, batch=1, queries=queries, head_dim=128)
            if anyattn.explain(*problem.tensors()[:3]).route == "wgmma":
                break
        own = [tensor[:, :1] for tensor in problem.tensors()[:3]]
        assert anyattn.explain(*own).route == "torch"
        # One head in the layout that arrives, so that its plan is there to be taken by mistake.
        alone = [tensor[0].transpose(0, 1).contiguous()[:, None].permute(1, 2, 0, 3) for tensor in own]
        anyattn.attention(*alone, enable_gqa=True)
        check_ulysses(problem, {}, trains=False)
        assert anyattn.explain(*own).route == "torch"


@pytest.mark.slow
def test_ulysses_takes_the_route_of_the_whole_problem(ranks):
    ranks.run(automatic_route)


def route_by_memory_order():
    """Small fp32 calls go to torch only in its own order. A rank gets that order, unless it has a single head."""
    problem, routes = Problem(heads=3, batch=1, queries=128, head_dim=64), []

    def attend(*operands):
        routes.append(anyattn.explain(*operands).route)
        return operands[0]

    with emulate("9.0"):
        for arrange, route in ((torch.Tensor.detach, "torch"), (torch.Tensor.contiguous, "wgmma")):
            whole = [arrange(tensor) for tensor in problem.tensors()[:3]]
            routes.clear()
            attend(*whole)
            for group in groups():
                ulysses_attention(*(problem.shard(tensor, group) for tensor in whole), group=group, attend=attend)
            assert set(routes) == {route}


def test_ulysses_chooses_by_the_callers_memory_order_on_every_rank(ranks):
    ranks.run(route_by_memory_order)


def test_heads_that_are_folded_into_the_batch_count_for_the_route():
    whole, part = ([torch.empty(batch, 1, 512, 128)] * 3 for batch in (64, 1))
    with emulate("9.0"):
        assert anyattn.explain(*part) != anyattn.explain(*whole)
        with head_shard.working_on(head_shard.HeadShard(2, 1, all_heads=128, all_key_heads=64, tokens_first=False)):
            found = anyattn.explain(*part)
        assert found == anyattn.explain(*whole)


def emulated(route, precision):
    problem = Problem(heads=4, key_heads=2, batch=1, queries=200, head_dim=64, dtype=torch.bfloat16)
    with emulate("9.0"), anyattn.settings(route=route):
        keywords, trains = GROUPED | {"precision": precision}, precision == "exact"
        check_ulysses(problem, keywords, trains, same_bits=1)
        check_ring(problem, keywords | {"is_causal": True}, trains)


@pytest.mark.slow
@pytest.mark.parametrize(("route", "precision"), [("wgmma", "fp8"), ("mma", "int8"), ("wgmma", "exact")])
def test_the_kernels_lossy_and_with_gradients(ranks, route, precision):
    ranks.run(emulated, route, precision)


def kernels_of_rings_backward_pass():
    problem = Problem(heads=1, batch=1, queries=200, head_dim=64, dtype=torch.bfloat16)
    *shards, upstream = (problem.shard(tensor) for tensor in problem.tensors())
    ran = set()
    with emulate("9.0") as device:
        prepare = device.prepare

        def watched_prepare(launches):
            launch = prepare(launches)
            return lambda tensors: ran.update(each.program.name for each in launches) or launch(tensors)

        device.prepare = watched_prepare
        with anyattn.settings(route="wgmma"):
            output = ring_attention(*leaves(shards))
        ran.clear()
        with anyattn.settings(route="torch"):
            output.backward(upstream)
    return ran


def test_rings_backward_pass_keeps_the_route_and_repeats_no_forward_pass(ranks):
    assert ranks.run(kernels_of_rings_backward_pass) == [{"bwd_preprocess", "backward_wgmma", "bwd_postprocess"}] * 3


def lossy_training(method):
    problem = Problem()
    shards = [problem.shard(tensor) for tensor in problem.tensors()]
    with emulate("9.0"), anyattn.settings(strict=True), pytest.raises(RuntimeError, match="no gradients"):
        results_of(METHODS[method], shards, precision="fp8")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = results_of(METHODS[method], shards, precision="fp8")
    for got, want in zip(found, results_of(METHODS[method], shards), strict=True):
        assert_same_bits(got, want)


@pytest.mark.parametrize("method", METHODS)
def test_a_lossy_call_that_needs_gradients_runs_exact_and_says_so(ranks, method):
    ranks.run(lossy_training, method)


def inside_a_model(method):
    problem, call = Problem(heads=2), functools.partial(METHODS[method], is_causal=True)
    shards = [problem.shard(tensor) for tensor in problem.tensors()]
    wanted = results_of(call, shards)
    assert wanted[0].transpose(1, 2).is_contiguous()
    assert call(*(shard.contiguous() for shard in shards[:3])).is_contiguous()
    for wrapped in (functools.partial(checkpoint, call, use_reentrant=False), torch.compile(call, backend="eager")):
        for got, want in zip(results_of(wrapped, shards), wanted, strict=True):
            assert_same_bits(got, want)

    value = leaves(shards)[2]
    call(shards[0], shards[1], value).backward(shards[3])
    assert_same_bits(value.grad, wanted[3])

    narrow = [shard.bfloat16() for shard in shards]
    with torch.autocast("cpu", torch.bfloat16):
        found = results_of(call, [*shards[:3], narrow[3]])
    for got, want in zip(found, results_of(call, narrow), strict=True):
        assert_same_bits(got.bfloat16(), want)


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_memory_order_checkpointing_compile_frozen_inputs_and_autocast(ranks, method):
    ranks.run(inside_a_model, method)


def ring_events(is_causal):
    """What a forward and backward pass does in turn: a transfer starts or ends, or so many scores are computed."""
    problem, events, send_recv = Problem(queries=600, weights=(1, 1, 4)), [], _ranks.Ranks.send_recv

    def watched_send_recv(*arguments):
        arrival, name = send_recv(*arguments), f"transfer {len(events)}"
        events.append(name)
        return lambda: events.append(name) or arrival()

    def watched(step):
        def run(ring, pair, *arguments):
            seen = torch.ones(len(pair.queries), len(pair.keys))
            events.append(int((seen.tril() if pair.is_causal else seen).sum()))
            return step(ring, pair, *arguments)

        return run

    with (
        mock.patch.object(_ranks.Ranks, "send_recv", watched_send_recv),
        mock.patch.multiple(
            _ring_passes, _attend=watched(_ring_passes._attend), _gradients=watched(_ring_passes._gradients)
        ),
    ):
        results_of(ring_attention, [problem.shard(tensor) for tensor in problem.tensors()], is_causal=is_causal)
    return events


@pytest.mark.parametrize("is_causal", [False, True])
def test_ring_computes_during_each_transfer(ranks, is_causal):
    for events in ranks.run(ring_events, is_causal):
        transfers = {event for event in events if isinstance(event, str)}
        assert len(transfers) == 6
        for name in transfers:
            start = events.index(name)
            assert any(isinstance(event, int) for event in events[start : events.index(name, start + 1)])


def test_ring_balances_causal_work_at_every_step(ranks):
    scores = [[event for event in events if isinstance(event, int)] for events in ranks.run(ring_events, True)]
    assert scores[0] == scores[1] == scores[2]
    assert sum(map(sum, scores)) == 2 * (600 * 601 // 2)


def bytes_sent(method):
    sent, all_to_all, send_recv = [], _ranks.Ranks.all_to_all, _ranks.Ranks.send_recv

    def watched_all_to_all(ranks, flat, counts, received):
        sent.append(flat.nbytes - counts[ranks.rank] * flat.itemsize)
        return all_to_all(ranks, flat, counts, received)

    def watched_send_recv(ranks, flat, *arguments):
        sent.append(flat.nbytes)
        return send_recv(ranks, flat, *arguments)

    shards = Problem(heads=6, key_heads=3, queries=100, dtype=torch.bfloat16).tensors()
    with mock.patch.multiple(_ranks.Ranks, all_to_all=watched_all_to_all, send_recv=watched_send_recv):
        output = METHODS[method](*leaves(shards[:3]), **GROUPED)
        forward = sum(sent)
        output.backward(shards[3])
    return shards[0].nbytes, shards[1].nbytes, forward, sum(sent) - forward


@pytest.mark.parametrize("method", METHODS)
def test_each_method_sends_the_bytes_that_the_docs_say(ranks, method):
    for q, k, *sent in ranks.run(bytes_sent, method):
        documented = {"ulysses": [(2 * q + 2 * k) * 2 / 3] * 2, "ring": [2 * k * 2, 6 * k * 2]}
        assert sent == pytest.approx(documented[method], rel=0.01)


def memory(method):
    """In shards of the query: what is kept for the backward pass, and the peak of both passes, by group."""
    measured = []
    for group in groups()[-2:]:
        shards, saved = Problem(heads=6, batch=16, queries=8, head_dim=256).tensors(), {}

        def note(tensor, saved=saved):
            saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            peak = peak_bytes(functools.partial(results_of, METHODS[method], shards, group=group), "cpu")
        measured.append((sum(saved.values()) / shards[0].nbytes, peak / shards[0].nbytes))
    return measured


@pytest.mark.parametrize("method", METHODS)
def test_memory_follows_the_share_and_not_the_sequence(ranks, method):
    (_, peak_of_two), (saved, peak_of_three) = ranks.run(memory, method)[-1]
    assert 3 <= saved < 4.1
    # A ring of three has one more buffer of gradients in flight than a ring of two.
    assert peak_of_three < 1.25 * peak_of_two


def with_one_rank_apart(method, change):
    query, key, value = Problem().tensors()[:3]
    arguments, call, apart = {"query": query, "key": key, "value": value}, METHODS[method], contextlib.nullcontext()
    if dist.get_rank() == 1:
        match change:
            case "heads":
                arguments = {name: tensor[:, :2] for name, tensor in arguments.items()}
            case "dtype":
                arguments = {name: tensor.half() for name, tensor in arguments.items()}
            case "gradients":
                key.requires_grad_()
            case "method":
                call = METHODS["ring" if method == "ulysses" else "ulysses"]
            case "setting":
                apart = anyattn.settings(precision="int8")
            case "tolerance":
                apart = anyattn.settings(tolerance=0.05)
            case _:
                arguments |= change
    with apart, pytest.raises((ValueError, TypeError)) as caught:
        call(**arguments)
    assert METHODS[method](*Problem().tensors()[:3]).shape == query.shape
    return f"{caught.typename}: {caught.value}"


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("heads", "disagree on the heads: 4 on rank 0, 2 on rank 1"),
        ("dtype", "disagree on the dtype"),
        ("gradients", "need gradients"),
        ("method", "disagree on the method"),
        ("setting", "disagree on precision: exact on rank 0, int8 on rank 1"),
        ("tolerance", "disagree on tolerance: 0 on rank 0, 0.05 on rank 1"),
        ({"is_causal": True}, "disagree on is_causal"),
        ({"scale": 0.5}, "disagree on scale: not given on rank 0, 0.5 on rank 1"),
        ({"query": None}, "TypeError: query is a NoneType"),
    ],
    ids=str,
)
def test_ranks_that_disagree_all_raise_and_can_go_on(ranks, method, change, message):
    for raised in ranks.run(with_one_rank_apart, method, change):
        assert message in raised


def refusals():
    problem = Problem(heads=2)
    tensors = problem.tensors()[:3]
    shards = [problem.shard(tensor) for tensor in tensors]
    cases = [
        ({"sinks": torch.zeros(1)}, "sinks has 1 heads"),
        ({"attn_mask": torch.zeros(3, 101, 101)}, "attn_mask has 3 heads"),
        ({"attn_mask": torch.zeros(30, 101)}, "attn_mask has shape"),
        ({"attend": lambda *operands, bias: None, "bias": torch.zeros(2)}, "bias holds a tensor"),
        ({"attend": lambda query, key, value: query[:, :, :1]}, "attend returned"),
        ({"attend": "vsa"}, "attend is 'vsa'"),
        ({"gate": tensors[0]}, "gate has shape"),
        ({"gate": shards[0], "replicated": tensors}, "gate has no entries"),
        ({"gate": shards[0]}, "unexpected keyword argument 'gate'"),
        ({"replicated": tensors[0]}, "must be three tensors"),
        ({"replicated": [tensor[:1] for tensor in tensors]}, "replicated has 1 for the batch"),
        ({"replicated": shards}, "disagree on replicated"),
        ({"tolerance": 1.5}, "tolerance is 1.5"),
        ({"tolerance": 0.1, "dense_tokens": (0, dist.get_rank())}, "disagree on dense_tokens"),
        ({"tolerance": 0.1, "dense_tokens": 5, "replicated": tensors}, "dense_tokens is 5"),
        ({"group": 0}, "group is 0"),
    ]
    for keywords, message in cases:
        with pytest.raises((ValueError, TypeError), match=message):
            ulysses_attention(*shards, **keywords)
    for call in METHODS.values():
        with pytest.raises(ValueError, match=r"must be \(batch, heads, tokens, size\)"):
            call(*(shard[0] for shard in shards))
        with pytest.raises(ValueError, match="pass enable_gqa=True"):
            call(*Problem(key_heads=2).tensors()[:3])
        # Only the ranks with work find this out.
        with anyattn.settings(route="mma"), pytest.raises(ValueError, match="need an NVIDIA card"):
            call(*map(replace(problem, weights=(1, 0, 1)).shard, tensors))


def test_refusals_reach_every_rank(ranks):
    ranks.run(refusals)


@pytest.mark.parametrize("method", METHODS)
def test_a_call_without_a_process_group_says_what_is_missing(method):
    with pytest.raises(ValueError, match="init_process_group"):
        getattr(anyattn.distributed, f"{method}_attention")(*Problem().tensors()[:3])


@pytest.mark.slow
def test_the_example_runs_under_torchrun():
    example = Path(__file__).parents[2] / "examples" / "sequence_parallel.py"
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *loopback, str(example)]
    variables = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    variables["PYTHONPATH"] = str(Path(anyattn.__file__).parents[1])
    with subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True) as torchrun:
        try:
            printed = torchrun.communicate(timeout=SECONDS)[0]
        finally:
            torchrun.terminate()  # Killed, it would leave its workers behind.
    assert torchrun.returncode == 0
    ulysses, ring = ([float(loss) for loss in line.split()[2:]] for line in printed.splitlines())
    assert ulysses[-1] < ulysses[0]
    assert ring == pytest.approx(ulysses, abs=2e-4)


def second_derivatives():
    problem = Problem(heads=3, queries=12, keys=12)
    whole = [tensor.double() for tensor in problem.tensors()[:3]]

    def penalty_gradients(function, tensors):
        own = [tensor.detach().requires_grad_() for tensor in tensors]
        first = torch.autograd.grad(function(*own).sum(), own, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), own)

    shards = [problem.shard(tensor) for tensor in whole]
    want = penalty_gradients(functools.partial(anyattn.attention, softcap=9.0), whole)
    got = penalty_gradients(functools.partial(ulysses_attention, softcap=9.0), shards)
    torch.testing.assert_close(got, [problem.shard(tensor) for tensor in want])
    with pytest.raises(RuntimeError, match="ring_attention has first derivatives only"):
        penalty_gradients(ring_attention, shards)


def test_ulysses_has_second_derivatives_and_a_ring_refuses_them(ranks):
    ranks.run(second_derivatives)
