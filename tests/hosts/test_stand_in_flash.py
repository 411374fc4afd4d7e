"""The flash_attn stand-in, versions 2 and 3."""

import functools
import itertools
import math
import pkgutil
from unittest import mock

import pytest
import torch

import anyattn
from support import reference, standing_in, watch
from support.standing_in import assert_close, assert_same_gradients, expected, inputs, offsets

VERSIONS = ["flash_attn", "flash_attn_interface"]
OPTIONS = {"softmax_scale": 0.4, "causal": True, "window_size": (3, 2), "softcap": 2.0}
MEANING = {"scale": 0.4, "is_causal": True, "window": (3, 2), "softcap": 2.0, "align": "bottom_right"}
PACKING = (offsets(0, 3, 9), offsets(0, 5, 13), 6, 8)
SLOPES = torch.tensor([0.5, 0.25, 0.125, 1.0])


@pytest.fixture(autouse=True)
def _stand_ins():
    with standing_in.all_of_them():
        yield


@pytest.fixture(params=VERSIONS)
def flash(request):
    return pkgutil.resolve_name(request.param)


def expected_packed(*tensors, packing=PACKING, **keywords):
    return reference.varlen_attention(*tensors, *packing, enable_gqa=True, **keywords)


@pytest.mark.parametrize(
    ("options", "meaning"),
    [({}, {}), (OPTIONS, MEANING), ({"window_size": (-1, 0)}, {"is_causal": True, "align": "bottom_right"})],
)
def test_batched_and_packed_calls_with_their_gradients(flash, options, meaning):
    leaves = inputs(key_heads=2, requires_grad=True)
    packed = [tensor[0] for tensor in leaves]
    for got, want in (
        (flash.flash_attn_func(*leaves, **options, return_attn_probs=True), expected(*leaves, **meaning)),
        (
            flash.flash_attn_varlen_func(*packed, *PACKING, **options, return_attn_probs=True),
            expected_packed(*packed, **meaning),
        ),
    ):
        assert len(got) == (3 if flash.__name__ == "flash_attn" else 2)
        assert_close(got[0], want[0])
        assert_close(got[1], want[1])
        assert_same_gradients(got[0], want[0], leaves)


def test_it_follows_the_setting_and_gives_a_contiguous_output(flash):
    transposed = [tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in inputs()]
    with watch.routes() as seen:
        assert flash.flash_attn_func(*transposed).is_contiguous()
        with anyattn.settings(precision="int8"):
            flash.flash_attn_func(*transposed)
    assert [call.precision for call in seen.ran] == ["exact", "int8"]


def test_a_row_without_keys_has_each_versions_lse(flash):
    output, lse, *_ = flash.flash_attn_func(*inputs(5, 2), causal=True, return_attn_probs=True)
    assert not output[:, :3].any()
    assert (lse[..., :3] == (math.inf if flash.__name__ == "flash_attn" else -math.inf)).all()
    assert lse[..., 3:].isfinite().all()


def test_every_function_of_version_2_passes_every_option_on():
    import flash_attn as flash

    tensors, ends = inputs(9, 9), offsets(0, 4, 9)
    query, qkv, kv = tensors[0], torch.stack(tensors, 2), torch.stack(tensors[1:], 2)
    packing = (ends, ends, 5, 5)
    want = expected(*tensors, **MEANING, alibi_slopes=SLOPES)[0]
    want_packed = expected_packed(*qkv[0].unbind(1), packing=packing, **MEANING, alibi_slopes=SLOPES)[0]
    for function, arguments, its_want in (
        (flash.flash_attn_func, tensors, want),
        (flash.flash_attn_qkvpacked_func, [qkv], want),
        (flash.flash_attn_kvpacked_func, [query, kv], want),
        (flash.flash_attn_varlen_func, [*qkv[0].unbind(1), *packing], want_packed),
        (flash.flash_attn_varlen_qkvpacked_func, [qkv[0], ends, 5], want_packed),
        (flash.flash_attn_varlen_kvpacked_func, [query[0], kv[0], *packing], want_packed),
    ):
        assert_close(function(*arguments, **OPTIONS, alibi_slopes=SLOPES), its_want)
        assert not function(*arguments, 1.0).any()


def test_version_3_unpacks_either_way():
    from flash_attn_interface import flash_attn_qkvpacked_func

    tensors, grouped = inputs(9, 9), inputs(9, 9, key_heads=2)
    assert_close(flash_attn_qkvpacked_func(torch.stack(tensors, 2), **OPTIONS), expected(*tensors, **MEANING)[0])
    assert_close(flash_attn_qkvpacked_func(torch.cat(grouped, 2), num_heads_q=4), expected(*grouped)[0])


def test_version_3_leaves_out_unused_tokens():
    from flash_attn_interface import flash_attn_varlen_func

    tensors = [tensor[0] for tensor in inputs()]
    want = expected_packed(*tensors, key_lengths=offsets(4, 2))[0]
    want[[2, 7, 8]] = 0
    assert_close(flash_attn_varlen_func(*tensors, *PACKING, offsets(2, 4), offsets(4, 2)), want)


@pytest.mark.parametrize("used_keys", [None, offsets(4, 6)])
def test_version_3_aligns_the_diagonal_to_the_last_used_query(used_keys):
    from flash_attn_interface import flash_attn_varlen_func

    leaves = [tensor[0].requires_grad_() for tensor in inputs()]
    used, want = [0, 1, 3, 4, 5, 6], torch.zeros(9, 4, 16, dtype=torch.float64)
    packing = (offsets(0, 2, 6), *PACKING[1:])
    want[used] = expected_packed(leaves[0][used], *leaves[1:], packing=packing, key_lengths=used_keys, **MEANING)[0]
    got = flash_attn_varlen_func(*leaves, *PACKING, offsets(2, 4), used_keys, **OPTIONS)
    assert_close(got, want)
    assert_same_gradients(got, want, leaves)


@pytest.mark.parametrize("device", watch.DEVICES)
def test_version_3_takes_e4m3_with_descales(device):
    import flash_attn_interface as flash

    narrow = [tensor.to(torch.float8_e4m3fn) for tensor in inputs(9, 9, key_heads=2, device=device)]
    descales = {f"{name}_descale": 0.25 + 2 * torch.rand(2, 2, device=device) for name in "qkv"}
    real = [
        tensor.double() * descale.repeat_interleave(tensor.shape[2] // 2, 1)[:, None, :, None]
        for tensor, descale in zip(narrow, descales.values(), strict=True)
    ]
    want, ends = expected(*real, **MEANING)[0], offsets(0, 9, 18).to(device)
    cache = [torch.zeros_like(tensor) for tensor in narrow[1:]]
    pools = [torch.zeros_like(tensor).view(6, 3, 2, 16) for tensor in narrow[1:]]
    table, options = offsets(4, 0, 2, 5, 3, 1).view(2, 3).to(device), OPTIONS | descales
    for got in (
        flash.flash_attn_func(*narrow, **options),
        flash.flash_attn_qkvpacked_func(torch.cat(narrow, 2), num_heads_q=4, **options),
        flash.flash_attn_varlen_func(*(tensor.flatten(0, 1) for tensor in narrow), ends, ends, 9, 9, **options),
        flash.flash_attn_with_kvcache(narrow[0], *cache, *narrow[1:], cache_seqlens=0, **options),
        flash.flash_attn_with_kvcache(narrow[0], *pools, *narrow[1:], cache_seqlens=0, page_table=table, **options),
    ):
        assert got.dtype == torch.bfloat16
        assert_close(got.view(want.shape), want, 6e-3)
    assert_close(flash.flash_attn_func(*narrow), expected(*(tensor.double() for tensor in narrow))[0], 4e-3)
    with pytest.raises(TypeError, match="all or none"):
        flash.flash_attn_func(*narrow[:2], narrow[2].bfloat16())
    with pytest.raises(ValueError, match=r"^v_descale has shape"):
        flash.flash_attn_func(*narrow, v_descale=torch.ones(2, 4, device=device))


def test_parts_of_the_keys_combine_forwards_and_backwards():
    """As ring attention does: each part's backward pass gets the output and the LSE of the whole."""
    from flash_attn.flash_attn_interface import _wrapped_flash_attn_backward, _wrapped_flash_attn_forward
    from flash_attn_interface import flash_attn_combine

    query, key, value = inputs(key_heads=2)
    halves = list(zip(key.chunk(2, 1), value.chunk(2, 1), strict=True))
    options = (0.0, 0.4, False, -1, -1, 2.0, None, False)
    outputs, lses, _, _ = zip(*(_wrapped_flash_attn_forward(query, *half, *options) for half in halves), strict=True)
    output, lse = flash_attn_combine(torch.stack(outputs), torch.stack(lses).mT)

    upstream, parts = torch.randn_like(query), []
    for half in halves:
        parts.append([torch.empty_like(tensor) for tensor in (query, *half)])
        _wrapped_flash_attn_backward(upstream, query, *half, output, lse.mT, *parts[-1], *options)
    of_query, of_key, of_value = zip(*parts, strict=True)

    leaves = [tensor.requires_grad_() for tensor in (query, key, value)]
    want = expected(*leaves, scale=0.4, softcap=2.0)[0]
    assert_close(output, want)
    got = (sum(of_query), torch.cat(of_key, 1), torch.cat(of_value, 1))
    for pair in zip(got, torch.autograd.grad(want, leaves, upstream.double()), strict=True):
        assert_close(*pair)


def test_the_packed_private_passes_with_rows_that_see_no_key():
    from flash_attn import flash_attn_interface as private

    tensors, packing = [tensor[0] for tensor in inputs()], (offsets(0, 5, 9), offsets(0, 3, 13), 5, 10)
    options = (0.0, 0.4, True, 3, 2, 2.0, SLOPES, False)
    output, lse, _, _ = private._flash_attn_varlen_forward(*tensors, *packing, *options)
    upstream, got = torch.randn_like(output), [torch.empty_like(tensor) for tensor in tensors]
    private._flash_attn_varlen_backward(upstream, *tensors, output, lse, *got, *packing, *options)
    leaves = [tensor.requires_grad_() for tensor in tensors]
    want = expected_packed(*leaves, packing=packing, **MEANING, alibi_slopes=SLOPES)[0]
    for pair in zip((output, *got), (want, *torch.autograd.grad(want, leaves, upstream.double())), strict=True):
        assert_close(*pair)


def test_zero_tensors_clears_the_lse_outside_the_sequences():
    from flash_attn.flash_attn_interface import _flash_attn_varlen_forward

    given = (*(tensor[0] for tensor in inputs()), offsets(1, 3, 7), offsets(0, 0, 13), 4, 13, 0.0, None, False)
    output, lse, _, _ = _flash_attn_varlen_forward(*given, zero_tensors=True)
    assert not output[[0, 7, 8]].any()
    assert (lse[:, [0, 7, 8]] == -math.inf).all()
    assert torch.equal(lse[:, 1:7], _flash_attn_varlen_forward(*given)[1][:, 1:7])


def training_steps(tensors, ends, **options):
    """Each function that has a backward pass, as a call that gives dQ, dK and dV. The packed ones take one entry."""
    import flash_attn as two
    import flash_attn_interface as three
    from flash_attn import flash_attn_interface as private

    longest, upstream = int(ends.diff().max()), torch.randn_like(tensors[0])
    packing = (ends, ends, longest, longest)

    def by_autograd(function, arrange, *rest):
        leaves = [tensor.detach().requires_grad_() for tensor in tensors]
        given = [leaf[0] for leaf in leaves] if rest else leaves
        output = function(*arrange(*given), *rest, **options)
        return torch.autograd.grad(output, leaves, upstream[0] if rest else upstream)

    def by_hand(forward, backward, *rest):
        of_output, *given = [tensor[0] if rest else tensor for tensor in (upstream, *tensors)]
        shared = (*rest, 0.0, None, options["causal"], -1, -1, 0.0, None)
        gradients = [torch.empty_like(tensor) for tensor in given]
        output, lse, _, _ = forward(*given, *shared, False)
        backward(of_output, *given, output, lse, *gradients, *shared, options["deterministic"])
        return gradients

    def apart(*given):
        return given

    def kv(query, *rest):
        return query, torch.stack(rest, -3)

    def qkv(query, *rest):
        groups = query.shape[-2] // rest[0].shape[-2]
        return [torch.stack([query, *(torch.cat([tensor] * groups, -2) for tensor in rest)], -3)]

    steps = {
        "2": (by_autograd, two.flash_attn_func, apart),
        "2 kv": (by_autograd, two.flash_attn_kvpacked_func, kv),
        "2 qkv": (by_autograd, two.flash_attn_qkvpacked_func, qkv),
        "2 varlen": (by_autograd, two.flash_attn_varlen_func, apart, *packing),
        "2 varlen kv": (by_autograd, two.flash_attn_varlen_kvpacked_func, kv, *packing),
        "2 varlen qkv": (by_autograd, two.flash_attn_varlen_qkvpacked_func, qkv, ends, longest),
        "3": (by_autograd, three.flash_attn_func, apart),
        "3 qkv": (by_autograd, three.flash_attn_qkvpacked_func, qkv),
        "3 varlen": (by_autograd, three.flash_attn_varlen_func, apart, *packing),
        "by hand": (by_hand, private._flash_attn_forward, private._flash_attn_backward),
        "by hand varlen": (by_hand, private._flash_attn_varlen_forward, private._flash_attn_varlen_backward, *packing),
    }
    return {name: functools.partial(*step) for name, step in steps.items()}


def test_every_function_passes_deterministic_on():
    from anyattn.hosts.stand_ins import calls

    tensors, results = inputs(9, 9, key_heads=2), {}
    for deterministic in (False, True):
        torch.manual_seed(0)
        for name, step in training_steps(tensors, offsets(0, 4, 9), causal=True, deterministic=deterministic).items():
            with mock.patch.object(calls, "deterministic_attention", wraps=calls.deterministic_attention) as repeatable:
                gradients = step()
            assert repeatable.call_count == deterministic, name
            torch.testing.assert_close(gradients, results.setdefault(name, gradients))


@pytest.mark.gpu
@pytest.mark.parametrize("dropout_p", [0.0, 0.1])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("key_heads", [4, 2])
@pytest.mark.parametrize("head_dim", [192, 64])
def test_deterministic_gradients_repeat(head_dim, key_heads, causal, dropout_p):
    """Long enough that many blocks would add to each row of dQ."""
    tensors = inputs(2048, 2048, key_heads=key_heads, head_dim=head_dim, device="cuda", dtype=torch.bfloat16)
    options = {"causal": causal, "deterministic": True, **({"dropout_p": dropout_p} if dropout_p else {})}
    for name, step in training_steps(tensors, offsets(0, 700, 2048).cuda(), **options).items():
        if dropout_p and not name.startswith("2"):
            continue  # The others have no dropout.
        runs = []
        for _ in range(4):
            torch.manual_seed(1)
            runs.append(step())
        for which, (first, *later) in zip("QKV", zip(*runs, strict=True), strict=True):
            assert first.any(), f"d{which} of {name}"
            assert all(torch.equal(first, other) for other in later), f"d{which} of {name}"


def rotated(tokens, angles, interleaved):
    """(tokens, heads, head dim), with each pair as a complex number."""
    result, count = tokens.clone(), angles.shape[1]
    for pair in range(count):
        places = [2 * pair, 2 * pair + 1] if interleaved else [pair, pair + count]
        turn = torch.complex(angles.cos(), angles.sin())[:, pair, None]
        result[..., places] = torch.view_as_real(torch.view_as_complex(tokens[..., places].contiguous()) * turn)
    return result


@pytest.mark.parametrize("device", watch.DEVICES)
@pytest.mark.parametrize(("causal", "interleaved"), list(itertools.product([False, True], repeat=2)))
def test_a_cache_is_appended_to_and_attended_to(flash, device, causal, interleaved):
    query, key, value = inputs(3, 3, key_heads=2, device=device)
    _, keys, values = inputs(keys=12, batch=3, key_heads=2, device=device)
    slots, lengths, pads, angles = [2, 0], [4, 9], [0, 2], torch.randn(12, 4, device=device)
    keys[2, 7:] = values[2, 7:] = math.nan
    want_keys, want_values, wants = keys.clone(), values.clone(), []
    for index, (slot, length, pad) in enumerate(zip(slots, lengths, pads, strict=True)):
        new = slice(length, length + 3)
        want_keys[slot, new], want_values[slot, new] = rotated(key[index], angles[new], interleaved), value[index]
        its_query = rotated(query[index], angles[new] if causal else angles[[length] * 3], interleaved)
        seen = (tensor[None, slot, pad : new.stop] for tensor in (want_keys, want_values))
        wants.append(expected(its_query[None], *seen, is_causal=causal, align="bottom_right"))

    tables = {"cache_seqlens": lengths, "cache_batch_idx": slots, "cache_leftpad": pads}
    tables = {name: offsets(*table).to(device) for name, table in tables.items()}
    rotary = {"rotary_cos": angles.cos(), "rotary_sin": angles.sin(), "rotary_interleaved": interleaved}
    got = flash.flash_attn_with_kvcache(
        query, keys, values, key, value, **tables, **rotary, causal=causal, return_softmax_lse=True
    )
    for part, want in zip(got, zip(*wants, strict=True), strict=True):
        assert_close(part, torch.cat(want))
    torch.testing.assert_close((keys, values), (want_keys, want_values), equal_nan=True)
    assert tables["cache_seqlens"].tolist() == lengths


def test_decoding_a_token_at_a_time_is_causal_attention(flash):
    tensors = inputs(6, 6, key_heads=2)
    cache = torch.full((2, 3, 8, 2, 16), math.nan)
    outputs = []
    for step in range(6):
        query, key, value = (tensor[:, step : step + 1] for tensor in tensors)
        outputs.append(flash.flash_attn_with_kvcache(query, *cache, key, value, cache_seqlens=step, **OPTIONS))
    assert_close(torch.cat(outputs, 1), expected(*tensors, **MEANING)[0])


def test_a_full_cache_needs_no_lengths_and_takes_slopes():
    from flash_attn import flash_attn_with_kvcache

    tensors = inputs()
    want = expected(*tensors, alibi_slopes=SLOPES, align="bottom_right")[0]
    assert_close(flash_attn_with_kvcache(*tensors, alibi_slopes=SLOPES), want)


def test_an_overflowing_cache_is_an_error_or_nan(flash):
    query, key, value = inputs(2, 2)
    cache = torch.zeros(2, 2, 5, 4, 16)
    with pytest.raises(ValueError, match="cache_seqlens is 4"):
        flash.flash_attn_with_kvcache(query, *cache, key, value, cache_seqlens=4)
    assert not cache.any()
    got = flash.flash_attn_with_kvcache(query, *cache, key, value, cache_seqlens=offsets(4, 0))
    assert got[0].isnan().all()
    assert_close(got[1], expected(query, key, value)[0][1])


@pytest.mark.parametrize("slot", [-1, 3])
def test_a_sequence_with_no_row_in_the_cache_writes_nothing_and_gives_nan(flash, slot):
    query, key, value = inputs(2, 2)
    cache = torch.zeros(2, 3, 5, 4, 16)
    tables = {"cache_seqlens": 0, "cache_batch_idx": offsets(slot, 1)}
    got, lse = flash.flash_attn_with_kvcache(query, *cache, key, value, return_softmax_lse=True, **tables)
    assert not cache[:, ::2].any()
    assert got[0].isnan().all()
    assert lse[0].isnan().all()
    assert_close(got[1], expected(query, key, value)[0][1])


TABLE = offsets(0, 1)


@pytest.mark.parametrize(
    ("name", "keywords"),
    [
        ("flash_attn:flash_attn_func", {"dropout_p": 0.1, "return_attn_probs": True}),
        ("flash_attn:flash_attn_with_kvcache", {"block_table": TABLE}),
        ("flash_attn:flash_attn_with_kvcache", {"rotary_cos": TABLE, "rotary_sin": TABLE}),
        ("flash_attn:flash_attn_with_kvcache", {"cache_seqlens": offsets(1, 2, 3)}),
        ("flash_attn_interface:flash_attn_func", {"qv": TABLE}),
        ("flash_attn_interface:flash_attn_func", {"k_descale": TABLE}),
        ("flash_attn_interface:flash_attn_varlen_func", {"attention_chunk": 4}),
        ("flash_attn_interface:flash_attn_varlen_func", {"seqused_q": offsets(1, 2, 3)}),
        ("flash_attn_interface:flash_attn_with_kvcache", {"page_table": TABLE}),
        ("flash_attn_interface:flash_attn_with_kvcache", {"cu_seqlens_k_new": offsets(0, 1, 2)}),
    ],
)
def test_what_it_cannot_honour_it_refuses(name, keywords):
    arguments = (*(tensor[0] for tensor in inputs()), *PACKING) if "varlen" in name else inputs()
    with pytest.raises(ValueError, match=f"^{next(iter(keywords))} "):
        pkgutil.resolve_name(name)(*arguments, **keywords)


def test_a_padding_mask_survives_unpadding():
    from flash_attn import bert_padding, flash_attn_varlen_qkvpacked_func

    tensors, mask = inputs(5, 5, requires_grad=True), torch.tensor([[1, 1, 1, 0, 0], [0, 1, 1, 1, 1]])
    packed, indices, ends, longest, used = bert_padding.unpad_input(torch.stack(tensors, 2), mask)
    assert (ends.tolist(), ends.dtype, longest, used.tolist()) == ([0, 3, 7], torch.int32, 4, [3, 4])
    got = bert_padding.pad_input(flash_attn_varlen_qkvpacked_func(packed, ends, longest), indices, 2, 5)
    want = expected(*tensors, mask.bool()[:, None, None])[0] * mask[..., None, None]
    assert_close(got, want)
    assert_same_gradients(got, want, tensors)


def test_unpadding_with_unused_and_joined_sequences():
    from flash_attn import bert_padding

    def plain(results):
        return [each.tolist() if isinstance(each, torch.Tensor) else each for each in results]

    tokens, mask = torch.arange(10, 18).view(2, 4), torch.tensor([[1, 0, 0, 0], [1, 1, 0, 0]])
    got = bert_padding.unpad_input(tokens, mask, torch.tensor([[0, 1, 0, 0], [0, 0, 0, 0]]))
    assert plain(got) == [[10, 11, 14, 15], [0, 1, 4, 5], [0, 2, 4], 2, [1, 2]]
    got = bert_padding.unpad_input_for_concatenated_sequences(tokens, torch.tensor([[1, 2, 0, 0], [1, 0, 0, 0]]))
    assert plain(got) == [[10, 11, 12, 14], [0, 1, 2, 4], [0, 1, 3, 4], 2]
