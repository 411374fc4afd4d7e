"""Real models of transformers, under the registered name and under `patch`."""

import contextlib
import inspect
import os

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import anyattn
from support.pretrained import load

transformers = pytest.importorskip("transformers")

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
DINOV2 = os.environ.get("ANYATTN_TEST_DINOV2", "facebook/dinov2-small")
"""A folder may stand in for the name, on a machine with no network."""


@pytest.fixture(autouse=True)
def _registered():
    anyattn.hosts.transformers.register()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@contextlib.contextmanager
def through_anyattn(model, way):
    model.set_attn_implementation("anyattn" if way == "registered" else "sdpa")
    with anyattn.patch() if way == "patched" else contextlib.nullcontext(), anyattn.audit() as audit:
        yield audit


def check_both_ways(model, run, calls, tolerance=2e-4):
    """Gives the features that the registered calls had."""
    model.set_attn_implementation("sdpa")
    expected = run()
    for way in ("patched", "registered"):
        with through_anyattn(model, way) as audit:
            assert_close(run(), expected, rtol=tolerance, atol=tolerance)
        assert sum(entry.count for entry in audit.calls) == calls
        assert all("modeling_" in entry.caller for entry in audit.calls)
    return {entry.features for entry in audit.calls}


def photograph(side):
    pixels = torch.from_numpy(pytest.importorskip("skimage.data").astronaut()).permute(2, 0, 1)[None] / 255
    return (F.interpolate(pixels, size=(side, side), mode="bicubic") - 0.45) / 0.225


@pytest.mark.slow
def test_dinov2():
    model, pixels = load(transformers.AutoModel, DINOV2, dtype=torch.float32), photograph(140)
    assert check_both_ways(model, lambda: model(pixels).last_hidden_state, calls=12) == {()}


@pytest.mark.slow
def test_bert_with_a_padded_batch():
    model = load(transformers.AutoModel, "google-bert/bert-base-uncased", attn_implementation="anyattn")
    tokens = torch.tensor([[101, 1996, 4937, 2938, 2006, 1996, 13523, 102], [101, 7592, 102, 0, 0, 0, 0, 0]])
    features = check_both_ways(model, lambda: model(tokens, tokens != 0).last_hidden_state, calls=12)
    assert features == {("mask",)}


@pytest.mark.slow
@pytest.mark.parametrize(("cache", "padded"), [("dynamic", False), ("dynamic", True), ("static", False)])
def test_gpt2_generating_with_a_cache(cache, padded):
    model, end = load(transformers.AutoModelForCausalLM, "openai-community/gpt2"), 50256
    tokens = torch.tensor([[464, 3139, 286, 4881, 318], [end, end, 15496, 11, 616]][: 1 + padded])
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": end, "cache_implementation": cache}

    def generate():
        made = model.generate(
            tokens, attention_mask=tokens != end, output_logits=True, return_dict_in_generate=True, **options
        )
        return made.sequences, made.logits

    check_both_ways(model, generate, calls=48)


@pytest.mark.slow
def test_whisper():
    model = load(transformers.AutoModelForSpeechSeq2Seq, "openai/whisper-tiny")
    sound, prompt = torch.randn(1, 80, 3000) * 0.3, torch.tensor([[50258, 50259, 50359, 50363]])
    features = check_both_ways(model, lambda: model(sound, decoder_input_ids=prompt).logits, 12, tolerance=1e-3)
    assert features == {(), ("causal",)}


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["registered", "patched"])
def test_dinov2_keeps_its_features_under_fp8(way):
    model, pixels = load(transformers.AutoModel, DINOV2, dtype=torch.float32).cuda(), photograph(644).cuda()
    exact = model(pixels).last_hidden_state
    route = "wgmma" if torch.cuda.get_device_capability() == (9, 0) else "mma"
    with anyattn.settings(precision="fp8", route=route), through_anyattn(model, way) as audit:
        lossy = model(pixels).last_hidden_state
    cosine = F.cosine_similarity(lossy.flatten(), exact.flatten(), dim=0).item()
    print(f"{audit}\ncosine {cosine:.6f}, least of a token {F.cosine_similarity(lossy, exact, dim=2).min():.6f}")
    ran = [(entry.query, entry.route, entry.precision, entry.count) for entry in audit.calls]
    assert ran == [((1, 6, 2117, 64), route, "fp8", 12)]
    assert not torch.equal(lossy, exact)
    assert cosine >= 0.999


DECODER = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
DECODER |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3, "pad_token_id": 0}
SMALL = {
    "llama": DECODER,
    "gemma2": {**DECODER, "attn_logit_softcapping": 0.5, "sliding_window": 3, "query_pre_attn_scalar": 4},
    "gpt_oss": {**DECODER, "sliding_window": 3, "num_local_experts": 2, "num_experts_per_tok": 1},
    "t5": {"vocab_size": 32, "d_model": 32, "d_kv": 16, "d_ff": 32, "num_layers": 2, "num_heads": 2},
}


def configured(family, **options):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {family}")
    return transformers.AutoConfig.for_model(family, **options)


def small(family, implementation, kind="AutoModel", **options):
    torch.manual_seed(0)
    config, kind = configured(family, **options), getattr(transformers, kind)
    make = getattr(kind, "from_config", None) or kind._from_config
    return make(config, attn_implementation=implementation).eval()


def check_against_eager(family, run, kind="AutoModel", **options):
    """Gives the audit's entries."""
    with anyattn.audit() as audit:
        found, expected = (run(small(family, name, kind, **options)) for name in ("anyattn", "eager"))
    assert_close(found, expected, rtol=1e-3, atol=1e-3)
    assert audit.calls
    return audit.calls


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    ("family", "feature"), [("llama", "gradients"), ("gemma2", "softcap"), ("gpt_oss", "sinks"), ("t5", "mask")]
)
@torch.enable_grad()
def test_grouped_heads_windows_caps_sinks_and_biases_match_eager(family, feature, padded):
    tokens = torch.randint(1, 32, (2, 9))
    real = torch.arange(9) >= torch.tensor([[0], [4 * padded]])
    decoder = {"decoder_input_ids": tokens} if family == "t5" else {}

    def step(implementation):
        model = small(family, implementation, **SMALL[family])
        output = model(tokens, real.long(), **decoder).last_hidden_state[real]
        output[:, 0].sum().backward()
        return output, [parameter.grad for parameter in model.parameters()]

    with anyattn.audit() as audit:
        assert_close(step("anyattn"), step("eager"), rtol=1e-3, atol=1e-3)
    assert any(feature in entry.features for entry in audit.calls)


@pytest.mark.parametrize("padded", [False, True])
def test_a_model_written_for_eager_attention_alone(padded):
    """Its layers have no `is_causal`, which elsewhere means True."""
    sizes = {name: size for name, size in DECODER.items() if name not in ("head_dim", "num_key_value_heads")}
    given = torch.randint(1, 32, (2, 9)), (torch.arange(9) < torch.tensor([[9], [9 - 4 * padded]])).long()
    with anyattn.audit() as audit:
        found, expected = (small("splinter", name, **sizes)(*given).last_hidden_state for name in ("anyattn", "eager"))
    assert_close(found, expected)
    assert audit.calls


GEMMA_4 = {**DECODER, "num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 16}
GEMMA_4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA_4 |= {"vocab_size_per_layer_input": 32, "hidden_size_per_layer_input": 8}


@pytest.mark.parametrize("family", ["gemma4_text", "gemma4_unified_text"])
@pytest.mark.parametrize("window", [5, 64])
@pytest.mark.parametrize(("kept", "static"), [(4, False), (4, True), (1, True)])
def test_layers_that_share_keys_keep_only_the_last_queries(family, window, kept, static):
    tokens = torch.randint(1, 32, (2, 12))

    def run(model):
        name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        cache = transformers.StaticCache(model.config, max_cache_len=20) if static else None
        return model(tokens, logits_to_keep=kept, **{name: cache}).logits

    calls = check_against_eager(family, run, "AutoModelForCausalLM", **GEMMA_4, sliding_window=window)
    assert static or window == 5 or not any("mask" in entry.features for entry in calls)


ENCODER = {"vocab_size": 32, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
ENCODER |= {"initializer_range": 0.3, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
PEGASUS_X = {"vocab_size": 32, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "block_size": 4}
PEGASUS_X |= {"encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "init_std": 0.3}
TOP_K = {**ENCODER, "num_key_value_heads": 4, "intermediate_size": 32, "kv_lora_rank": 16, "q_lora_rank": 16}
TOP_K |= {"index_topk": 4}


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize(
    ("family", "kind", "options"),
    [
        pytest.param("pegasus_x", "AutoModel", PEGASUS_X, id="wrong flag in a decoder"),
        pytest.param("umt5", "AutoModel", SMALL["t5"], id="wrong flag and a bias"),
        pytest.param("aimv2_text_model", "Aimv2TextModel", ENCODER, id="wrong flag in a text tower"),
        pytest.param("videoprism_text_model", "VideoPrismTextModel", ENCODER, id="wrong flag and a cap"),
        pytest.param("deepseek_v32", "AutoModel", TOP_K, id="top-k mask by name"),
        pytest.param("gpt2", "AutoModel", {**ENCODER, "reorder_and_upcast_attn": True}, id="own path for eager"),
    ],
)
def test_models_that_treat_implementations_differently_match_eager(family, kind, options, padded):
    tokens, real = torch.randint(3, 32, (2, 9)), torch.arange(9) < torch.tensor([[9], [9 - 4 * padded]])
    decoder = {"decoder_input_ids": tokens} if family in ("pegasus_x", "umt5") else {}

    def run(model):
        output = model(input_ids=tokens, attention_mask=real.long(), **decoder).last_hidden_state
        return output[:, :9][real]

    check_against_eager(family, run, kind, **options)


def test_cross_attention_without_a_flag_or_a_mask_is_not_causal():
    from transformers.models.mllama.modeling_mllama import MllamaTextConfig, MllamaTextCrossAttention

    config = MllamaTextConfig(hidden_size=32, num_attention_heads=4, num_key_value_heads=2)
    layer, text, image = MllamaTextCrossAttention(config, 0), torch.randn(1, 5, 32), torch.randn(1, 7, 32)
    config._attn_implementation = "eager"
    expected = layer(text, image)[0]
    config._attn_implementation = "anyattn"
    assert_close(layer(text, image)[0], expected)


@pytest.mark.parametrize(
    "family",
    ["bark", "data2vec-vision", "deepseek_ocr2", "git", "gpt_neo", "sam", "sam_hq", "superglue", "unlimited_ocr"],
)
def test_a_model_that_looks_its_layers_up_by_name_is_refused(family):
    config = configured(family)
    kind = transformers.AutoModelForKeypointMatching if family == "superglue" else transformers.AutoModel
    with torch.device("meta"), pytest.raises(ValueError, match=r"some layers of .* use anyattn\.patch"):
        kind.from_config(config, attn_implementation="anyattn")


def test_a_model_that_leaves_its_blocks_out_of_the_mask_is_refused():
    layers = {"sparse_attention_config": {"sparse_attention_freq": [1, 1]}, "moe_layer_freq": [0, 0], "rotary_dim": 8}
    model = small("minimax_m3_vl_text", "anyattn", **DECODER, **layers, index_n_heads=2, dense_intermediate_size=32)
    with pytest.raises(ValueError, match="block_indices"):
        model(torch.randint(1, 32, (1, 9)))


def registered(*arguments, **keywords):
    return transformers.AttentionInterface()["anyattn"](torch.nn.Module(), *arguments, **keywords)[0].transpose(1, 2)


def test_a_sink_for_each_query_and_a_float_mask_with_a_bias():
    query, key, value = torch.randn(3, 2, 4, 5, 16)
    mask, bias, sinks = torch.randn(2, 1, 5, 5).half(), torch.randn(1, 4, 5, 5).half(), torch.randn(2, 4, 5, 1)
    expected = torch.cat([query @ key.mT * 0.3 + (mask + bias), sinks], 3).softmax(3)[..., :-1] @ value
    assert_close(registered(query, key, value, mask, scaling=0.3, position_bias=bias, sinks=sinks), expected)
    assert not registered(query, key, value, None, dropout=1.0).any()
    with pytest.raises(ValueError, match="block_indices"):
        registered(query, key, value, None, block_indices=torch.zeros(1))


@pytest.mark.parametrize("kind", ["none", "bool", "float"])
def test_top_k_keys_that_the_mask_lacks_are_honoured(kind):
    query, key, value = torch.randn(3, 1, 2, 4, 16)
    indices, causal = torch.tensor([[[0, 3], [1, -1], [2, 0], [1, 3]]]), torch.ones(1, 1, 4, 4, dtype=torch.bool).tril()
    mask = {"none": None, "bool": causal, "float": causal.float().log()}[kind]
    visible = torch.tensor([[1, 0, 0, 0], [0, 1, 0, 0], [1, 0, 1, 0], [0, 1, 0, 1]], dtype=torch.bool)
    expected = F.scaled_dot_product_attention(query, key, value, visible)
    assert_close(registered(query, key, value, mask, indices=indices), expected)
    with pytest.raises(ValueError, match="indices has shape"):
        registered(query, key, value, mask, indices=indices[None])


def test_a_model_with_attention_of_its_own_is_refused():
    model = small("bloom", "anyattn", vocab_size=32, hidden_size=16, n_layer=1, n_head=2)
    with pytest.raises(ValueError, match="BloomConfig do not use"):
        model(torch.ones(1, 5, dtype=torch.long))


@pytest.mark.slow
def test_a_registered_model_compiles_whole():
    model, tokens = small("llama", "anyattn", **DECODER, use_cache=False), torch.randint(1, 32, (2, 9))
    real = (torch.arange(9) >= torch.tensor([[0], [4]])).long()
    torch.compiler.reset()
    with anyattn.audit() as audit:
        found = torch.compile(model, backend="aot_eager", fullgraph=True)(tokens, real).last_hidden_state
    assert_close(found, model(tokens, real).last_hidden_state)
    assert sum(entry.count for entry in audit.calls) == 2
