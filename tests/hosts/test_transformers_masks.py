"""Padding, windows and packing reach anyattn without a square mask, and every other mask stays right."""

import contextlib
import copy
import ctypes
import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import anyattn
from anyattn.hosts import _pattern_calls
from emulator import emulate
from support import limits, watch

transformers = pytest.importorskip("transformers")
masking = pytest.importorskip("transformers.masking_utils")

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")

SIZES = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.2, "use_cache": False}
DECODER = {**SIZES, "num_key_value_heads": 1, "head_dim": 16}
FAMILIES = {
    "llama": DECODER,
    "mistral": {**DECODER, "sliding_window": 4},
    "gemma": {**DECODER, "head_dim": 256},
    "gemma2": {**DECODER, "sliding_window": 4, "attn_logit_softcapping": 1.0},
    "gpt_oss": {**DECODER, "sliding_window": 4, "num_local_experts": 2, "num_experts_per_tok": 1},
    "bert": {**SIZES, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
    "modernbert": {**SIZES, "local_attention": 6, "global_attn_every_n_layers": 2},
}
TOKENS = 20


@pytest.fixture(autouse=True)
def _registered():
    anyattn.hosts.transformers.register()
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def chunks_for_free(monkeypatch):
    """On a CPU, calls as short as these would otherwise keep their masks."""
    monkeypatch.setattr(_pattern_calls, "_CHUNK_COST", 0)
    monkeypatch.setattr(_pattern_calls, "_LEAST_SCORES_TO_SKIP", 0)
    return monkeypatch


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(_pattern_calls, "_form_on_a_cpu", _pattern_calls._form_on_a_gpu)


def small(family, implementation, kind="AutoModel", **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family] | options)
    return getattr(transformers, kind).from_config(config, attn_implementation=implementation)


def spans(*bounds):
    places = torch.arange(TOKENS)
    return torch.stack([(places >= start) & (places < stop) for start, stop in bounds]).long()


def positions(*rows):
    return torch.stack([torch.cat([torch.arange(length) for length in lengths]) for lengths in rows])


def offsets(*lengths):
    cu_seqlens = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    return {"cu_seq_lens_q": cu_seqlens, "cu_seq_lens_k": cu_seqlens, "max_length_q": 1, "max_length_k": 1}


def step(model, tokens, **inputs):
    """The states of the real tokens, and the gradients."""
    output = model(tokens, **inputs).last_hidden_state
    if (real := inputs.get("attention_mask")) is not None and real.dim() == 2:
        output = output[real.bool()]
    (output * torch.arange(32, device=output.device).cos()).sum().backward()
    return output, [parameter.grad for parameter in model.parameters()]


def check(family, inputs, for_eager=None, prepare=lambda model: None, device="cpu"):
    """Gives the features of each kind of call."""
    tokens, results = torch.randint(1, 32, (2, TOKENS), device=device), []
    with anyattn.audit() as audit:
        for name, given in (("anyattn", inputs), ("eager", for_eager or inputs)):
            prepare(model := small(family, name).to(device))
            moved = {key: value.to(device) if torch.is_tensor(value) else value for key, value in given.items()}
            results.append(step(model, tokens, **moved))
    assert_close(*results, rtol=2e-3, atol=2e-3)
    assert audit.calls
    return [set(entry.features) for entry in audit.calls]


PACKED = {"position_ids": positions((7, 1, 12), (11, 9))}
BATCHES = {
    "whole": ({}, None),
    "right": ({"attention_mask": spans((0, 20), (0, 13))}, "key_lengths"),
    "left": ({"attention_mask": spans((6, 20), (1, 20))}, "packed"),
    "both sides": ({"attention_mask": spans((3, 15), (0, 20))}, "mask"),
    "packed": (PACKED, "packed"),
    "packed, with offsets": (PACKED | offsets(7, 1, 12, 11, 9), "packed"),
}


# ModernBERT finds no packing in `position_ids`, so eager is no reference for it.
each_batch = pytest.mark.parametrize(
    ("family", "batch"),
    [
        *itertools.product(["llama", "gemma2", "gpt_oss", "bert"], BATCHES),
        *(("modernbert", batch) for batch in BATCHES if "packed" not in batch),
    ],
)


@pytest.fixture
def no_square_mask(monkeypatch):
    original = masking.sdpa_mask

    def sdpa_mask(**keywords):
        mask = original(**keywords)
        assert mask is None or mask.shape[2] == 1 or mask.stride(2) == 0
        return mask

    monkeypatch.setattr(masking, "sdpa_mask", sdpa_mask)
    # `eager_mask` calls it too.
    monkeypatch.setitem(masking.AttentionMaskInterface._global_mapping, "eager", additive(original))


def additive(sdpa_mask):
    def eager_mask(**keywords):
        mask = sdpa_mask(**keywords | {"allow_is_causal_skip": False})
        return None if mask is None else torch.where(mask, 0, torch.finfo(torch.float32).min)

    return eager_mask


@each_batch
def test_a_batch_matches_eager_without_a_square_mask(no_square_mask, family, batch):
    inputs, feature = BATCHES[batch]
    calls = check(family, inputs)
    assert any("window" in features for features in calls) == (family not in ("llama", "bert"))
    if "bert" not in family or "packed" in batch:  # A CPU's fused kernel takes their padding as one row of a mask.
        assert all(features & {"key_lengths", "packed", "mask"} == {feature} - {None} for features in calls)


@pytest.mark.gpu
@each_batch
def test_a_batch_matches_eager_in_fp32_on_a_gpu(family, batch):
    inputs, _ = BATCHES[batch]
    if family in ("gpt_oss", "bert") and "packed" in batch:
        pytest.importorskip("transformers", minversion="5.27")  # Earlier ones find no packing in these models.
    check(family, inputs, device="cuda")


@pytest.mark.parametrize("batch", ["right", "left", "packed"])
@pytest.mark.parametrize(("in_chunks", "limit"), [(False, 0), (True, 0), (True, 2**28)])
def test_each_form_that_a_gpu_may_choose(as_on_a_gpu, monkeypatch, batch, in_chunks, limit):
    monkeypatch.setattr(_pattern_calls, "_runs_in_chunks", lambda *_: in_chunks)
    monkeypatch.setattr(_pattern_calls, "_MAX_MASK_ELEMENTS", limit)
    calls = check("gemma2", BATCHES[batch][0])
    assert all(("mask" in features) == (in_chunks and (batch != "packed" or limit > 0)) for features in calls)
    assert any("window" in features for features in calls) == (limit == 0)


def features_of(kind, shape, dtype=torch.float32, **keywords):
    """The route and the features of one training call of a layer, with (batch, heads, tokens, head dim) of `shape`."""
    batch, _, tokens, _ = shape
    config = transformers.AutoConfig.for_model("llama", **DECODER, sliding_window=16)
    config._attn_implementation = "anyattn"
    places = torch.arange(tokens).expand(batch, -1)
    create, real, extras = {
        "right": (masking.create_causal_mask, places < tokens - 5, {}),
        "left": (masking.create_causal_mask, places >= 5, {}),
        "window": (masking.create_sliding_window_causal_mask, None, {}),
        "packed": (masking.create_causal_mask, None, {"position_ids": places % 24}),
        "two long ones": (masking.create_causal_mask, None, {"position_ids": places % (tokens // 2)}),
        "encoder": (masking.create_bidirectional_mask, places < tokens - 5, {}),
    }[kind]
    mask = create(config, torch.empty(batch, tokens, 1), real, None, **extras)
    query = torch.randn(shape, dtype=dtype, requires_grad=True)
    with anyattn.audit() as audit:
        transformers.AttentionInterface()["anyattn"](torch.nn.Module(), query, query, query, mask, **keywords)
    (entry,) = audit.calls
    return entry.route, set(entry.features)


@pytest.mark.parametrize("kind", ["right", "left", "window", "packed", "two long ones"])
@pytest.mark.parametrize("tokens", [256, 1024])
@pytest.mark.parametrize("softcap", [None, 30.0])
def test_a_cpu_keeps_the_mask_where_chunks_would_be_slower(chunks_for_free, kind, tokens, softcap):
    chunks_for_free.undo()
    skips_enough = tokens == 1024 and (softcap is not None or kind in ("window", "packed"))
    assert ("mask" in features_of(kind, (1, 1, tokens, 8), softcap=softcap)[1]) != skips_enough


@pytest.mark.parametrize(("card", "route"), [("8.6", "mma"), ("9.0", "wgmma")])
@pytest.mark.parametrize("kind", ["window", "packed"])
def test_training_with_dropout_reaches_the_kernels_with_no_square_mask(as_on_a_gpu, no_square_mask, card, route, kind):
    with emulate(card):
        found, features = features_of(kind, (1, 1, 48, 64), torch.bfloat16, dropout=0.1)
    assert found == route
    assert features >= {kind, "dropout", "gradients"}


@pytest.mark.parametrize(("route", "feature"), [("auto", "mask"), ("mma", "key_lengths")])
def test_an_encoder_gets_lengths_only_where_the_kernels_would_take_its_mask(as_on_a_gpu, route, feature):
    """With so many short sequences torch's kernel leads."""
    with emulate("8.6"), anyattn.settings(route=route):
        found, features = features_of("encoder", (13, 2, 16, 64), torch.bfloat16)
    assert found == route.replace("auto", "torch")
    assert features & {"mask", "key_lengths"} == {feature}


def with_a_full_mask(model):
    """As under `torch.compile`, or in a model that edits its mask."""

    def hook(layer, arguments, keywords):
        mask = keywords["attention_mask"]
        return arguments, keywords | {"attention_mask": None if mask is None else mask.clone()}

    for layer in model.layers:
        layer.register_forward_pre_hook(hook, with_kwargs=True)


@pytest.mark.parametrize(("family", "prepare"), [("llama", None), ("mistral", None), ("mistral", with_a_full_mask)])
def test_offsets_alone_keep_sequences_apart(family, prepare):
    """Rotary embeddings see only differences of positions, so these need not restart."""
    calls = check(family, offsets(7, 1, 12, 11, 9), PACKED, prepare or (lambda model: None))
    assert all(("mask" if prepare else "packed") in features for features in calls)


@torch.no_grad()
def test_offsets_in_an_encoder_that_keeps_its_positions_out_of_the_mask(no_square_mask):
    tokens, eager = torch.randint(1, 32, (1, TOKENS)), small("modernbert", "eager")
    found = small("modernbert", "anyattn")(tokens, position_ids=positions((7, 13)), **offsets(7, 13))
    want = torch.cat([eager(part).last_hidden_state for part in tokens.split((7, 13), 1)], 1)
    assert_close(found.last_hidden_state, want, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", ["llama", "bert"])
def test_offsets_that_count_only_the_real_tokens_of_a_padded_batch_are_not_applied(family):
    inputs = {"attention_mask": spans((0, 13), (0, 20)), "position_ids": positions((20,), (20,))}
    check(family, inputs | offsets(13, 20), inputs)


def test_offsets_of_other_tokens_are_not_applied():
    query, key, value = torch.randn(3, 1, 2, TOKENS, 16)
    attend = transformers.AttentionInterface()["anyattn"]
    for keys, inputs in ((TOKENS, offsets(7, 9)), (9, offsets(7, 13) | {"position_ids": positions((7, 13))})):
        given = (query, key[:, :, :keys], value[:, :, :keys])
        found = attend(torch.nn.Module(), *given, None, is_causal=False, **inputs)[0]
        assert_close(found.transpose(1, 2), F.scaled_dot_product_attention(*given))


@pytest.mark.parametrize("cache", ["DynamicCache", "StaticCache"])
@pytest.mark.parametrize("real", [spans((0, 20), (0, 20)), spans((0, 20), (3, 20)), spans((0, 20), (0, 15))])
@torch.no_grad()
def test_a_prompt_in_parts_and_a_decoding_step(cache, real):
    tokens = torch.randint(1, 32, (2, TOKENS))

    def run(model):
        held = getattr(transformers, cache)(config=model.config, **{"max_cache_len": 30} if "Static" in cache else {})
        parts = [
            model(tokens[:, start:stop], real[:, :stop], None, held, use_cache=True).last_hidden_state
            for start, stop in itertools.pairwise((0, 9, 19, 20))
        ]
        return torch.cat(parts, 1)[real.bool()]

    assert_close(run(small("gemma2", "anyattn")), run(small("gemma2", "eager")), rtol=1e-3, atol=1e-3)


def made(implementation, create=masking.create_causal_mask, real=None, **keywords):
    config = transformers.AutoConfig.for_model("llama", **DECODER, attention_chunk_size=6, sliding_window=4)
    config._attn_implementation = implementation
    return create(config, torch.empty(2, TOKENS, 32), real, None, **keywords)


def assert_attends_by(mask, want):
    query, key, value = torch.randn(3, 2, 2, TOKENS, 16)
    found = transformers.AttentionInterface()["anyattn"](torch.nn.Module(), query, key, value, mask)[0]
    assert_close(found.transpose(1, 2), F.scaled_dot_product_attention(query, key, value, want))


INTERLEAVED = torch.arange(TOKENS).expand(2, -1) % 2
OTHER_MASKS = {
    "or": {"or_mask_function": lambda batch, head, query, key: key < 5},
    "and": {"and_mask_function": lambda batch, head, query, key: (query - key) % 3 == 0},
    "and, a known one": {"and_mask_function": masking.sliding_window_overlay(3), **PACKED},
    "interleaved sequences": {"and_mask_function": masking.packed_sequence_mask_function(INTERLEAVED)},
    "chunked": {"create": masking.create_chunked_causal_mask, "real": spans((0, 20), (4, 20))},
    "image blocks": {"block_sequence_ids": torch.arange(TOKENS).expand(2, -1) // 5 - 1},
    "holes": {"real": 1 - spans((4, 9), (1, 2))},
    "an entry of padding alone": {"real": spans((0, 0), (5, 20))},
    "custom": {"real": torch.rand(2, 1, TOKENS, TOKENS) < 0.5},
}


@pytest.mark.parametrize("kind", OTHER_MASKS)
def test_any_other_mask_means_what_it_does_under_sdpa(kind):
    assert_attends_by(*(made(name, **OTHER_MASKS[kind]) for name in ("anyattn", "sdpa")))


def edited(edit):
    return lambda mask: (edit(mask), mask)[1]


EDITS = {
    "a new mask": lambda mask: mask | torch.eye(TOKENS, dtype=torch.bool).flip(0),
    "a list": lambda mask: torch.cat([mask[..., 3:], mask[..., :3]], 3),
    "reshaped": lambda mask: mask.reshape(-1).flip(0).view(mask.shape),
    "in place": edited(lambda mask: mask.logical_not_()),
    "through a view": edited(lambda mask: mask[..., 2].fill_(True)),
    "through an alias": edited(lambda mask: mask.detach()[..., 2].fill_(True)),
    "through data": edited(lambda mask: mask.data[..., 2].fill_(True)),
    "through numpy": edited(lambda mask: mask.numpy().fill(True)),
    "through DLPack": edited(lambda mask: torch.from_dlpack(mask).fill_(True)),
    "through its address": edited(lambda mask: ctypes.memset(mask.data_ptr(), 1, 5)),
    "shared": lambda mask: mask.share_memory_(),
    "data replaced": edited(lambda mask: setattr(mask, "data", ~mask[:1])),
    "reshaped in place": lambda mask: mask.squeeze_(1).transpose_(1, 2)[:, None],
    "copied": lambda mask: torch.tensor(pickle.loads(pickle.dumps(mask)).tolist()) & copy.deepcopy(mask),
}


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("edit", EDITS)
def test_a_model_may_read_and_edit_its_mask(edit, mode):
    with mode():
        assert_attends_by(*(EDITS[edit](made(name, real=spans((0, 20), (4, 20)))) for name in ("anyattn", "sdpa")))


def saving_copies(**_):
    """What `save_on_cpu` does with pinned memory, which needs a GPU."""
    return torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor), lambda tensor: tensor
    )


@pytest.mark.parametrize("offload", [False, True], ids=["kept", "offloaded"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_repeats_the_call_of_its_first_pass(monkeypatch, reentrant, offload):
    """BERT passes its mask by position, so the checkpoint saves it. With dropout, another form would drop others."""
    monkeypatch.setattr(transformers.modeling_utils, "save_on_cpu", saving_copies)
    tokens = torch.randint(1, 32, (2, TOKENS))

    def run(checkpointed):
        model = small("bert", "anyattn", attention_probs_dropout_prob=0.5)
        if checkpointed:
            model.activation_checkpointing_enable({"use_reentrant": reentrant}, offload=offload)
        elif offload:
            model.encoder.register_forward_pre_hook(
                lambda _, given, named: (given, named | {"attention_mask": named["attention_mask"].clone()}),
                with_kwargs=True,
            )
        return step(model, tokens, **PACKED)

    assert_close(run(True), run(False), rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("whole", [True, False], ids=["model", "layers"])
def test_compiled(whole):
    def prepare(model):
        if model.config._attn_implementation == "anyattn":
            for module in [model] if whole else model.layers:
                module.compile(backend="aot_eager", fullgraph=True)

    torch.compiler.reset()
    check("mistral", PACKED | offsets(7, 1, 12, 11, 9), prepare=prepare)


DEVICES = ["cpu", *(pytest.param(route, marks=pytest.mark.gpu) for route in ("mma", "wgmma"))]


@contextlib.contextmanager
def on(place):
    """The CPU in fp32, or a forced kernel route in bf16. Gives the device and the audit."""
    if place == "wgmma" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs Hopper")
    with anyattn.settings(route="auto" if place == "cpu" else place), anyattn.audit() as audit:
        yield "cpu" if place == "cpu" else "cuda"
    assert audit.calls
    assert all(entry.route == ("torch" if place == "cpu" else place) for entry in audit.calls)
    assert all("packed" in entry.features and "mask" not in entry.features for entry in audit.calls)


def loss_of(model, tokens, labels, **inputs):
    """Summed over the labels that are not -100."""
    with torch.autocast("cuda", torch.bfloat16, enabled=tokens.is_cuda):
        logits = model(tokens, **inputs).logits
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="sum")


@pytest.mark.parametrize("place", DEVICES)
def test_a_packed_batch_of_32768_tokens(chunks_for_free, place):
    """Eager attention gets the same sequences as two batches, since its square mask would take 4 GiB."""
    chunks_for_free.undo()
    with on(place) as device:
        batches = [torch.randint(1, 32, shape, device=device) for shape in ((128, 200), (128, 56))]
        tokens = torch.cat(batches, 1).view(1, 32768)
        position_ids = positions((200, 56) * 128).to(device)
        ours, eager = (
            small("llama", name, "AutoModelForCausalLM", num_hidden_layers=1).to(device)
            for name in ("anyattn", "eager")
        )
        losses = []

        def train():
            losses.append(loss_of(ours, tokens, tokens * 7 % 32, position_ids=position_ids))
            losses[0].backward()

        assert watch.peak_bytes(train, device) < 32768**2 / 4
    want = sum(loss_of(eager, batch, batch * 7 % 32) for batch in batches)
    want.backward()
    limit = 1e-4 if place == "cpu" else 3e-2
    assert_close(losses[0], want, rtol=limit / 10, atol=0)
    for found, expected in zip(ours.parameters(), eager.parameters(), strict=True):
        assert limits.relative_error(found.grad, expected.grad) < limit


def describe_packing(model, position_ids):
    """Offsets for anyattn, and a square mask for eager, since not every version's BERT reads the positions for it."""
    sequences = (position_ids.flatten() == 0).cumsum(0) - 1
    if model.config._attn_implementation == "anyattn":
        return offsets(*sequences.bincount().tolist())
    sequences = sequences.view_as(position_ids)
    visible = sequences[:, None, :, None] == sequences[:, None, None, :]
    visible = visible if model.config.model_type == "bert" else visible.tril()
    return {"attention_mask": torch.where(visible, 0, -1e9)}


def loss_curve(model, device, steps=40):
    """Each token's label is the first token of its own sequence, which only attention within that can tell."""
    generator, losses = torch.Generator().manual_seed(0), []
    optimizer = torch.optim.Adam(model.to(device).parameters(), 3e-3)
    position_ids = positions((3, 9, 5, 7) * 2, (6, 4, 2, 12) * 2).repeat(4, 1)
    packing = {"position_ids": position_ids} | describe_packing(model, position_ids)
    packing = {name: value.to(device) if torch.is_tensor(value) else value for name, value in packing.items()}
    for _ in range(steps):
        tokens = torch.randint(9, 32, position_ids.shape, generator=generator)
        tokens = tokens.where(position_ids > 0, tokens % 8 + 1)
        labels = tokens.gather(1, torch.arange(tokens.shape[1]) - position_ids)
        loss = loss_of(model, tokens.to(device), labels.to(device), **packing)
        optimizer.zero_grad()
        (loss / labels.numel()).backward()
        optimizer.step()
        losses.append(loss.item() / labels.numel())
    return torch.tensor(losses).view(-1, 5).mean(1)


@pytest.mark.parametrize("place", DEVICES)
@pytest.mark.parametrize("family", ["bert", "gemma"])
def test_packed_training_follows_the_loss_curve_of_eager(family, place):
    kind, options = "AutoModelForCausalLM", {"initializer_range": 0.05}
    if family == "bert":
        kind, options = "AutoModelForMaskedLM", options | {"hidden_size": 64, "attention_probs_dropout_prob": 0.1}
    with on(place) as device:
        found = loss_curve(small(family, "anyattn", kind, **options), device)
    want = loss_curve(small(family, "eager", kind, **options), device)
    assert want[-1] < want[0] / 3
    # Dropout draws other masks than eager's, and bf16 rounds otherwise.
    assert_close(found, want, rtol=0, atol=1e-3 if (family, place) == ("gemma", "cpu") else 0.06)
