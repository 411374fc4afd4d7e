"""`attn_implementation="anyattn"` for transformers."""

from __future__ import annotations

import contextlib
import functools
import importlib
import math
import sys
from typing import Any, NoReturn

import torch
from torch import Tensor

from anyattn._compat import is_traced, is_transformed
from anyattn._core.api import attention
from anyattn.hosts import _pattern_calls
from anyattn.hosts._lazy_mask import LazyMask, lazy_mask
from anyattn.hosts._mask_patterns import Pattern, pattern_of

__all__ = ["register"]

_NAME = "anyattn"
_conventions: dict[str, str] = {}

# These families declare SDPA support, but their causal layers have `is_causal=False`, so they always need a mask.
_WRONG_FLAGS = ("aimv2", "pegasus_x", "umt5", "videoprism")  # UMT5's is right in transformers 5.27.
# These look a layer's class up by the implementation's name, and would raise a bare `KeyError` for "anyattn".
_WITH_CLASS_TABLES = (
    *("bark", "data2vec_vision", "deepseek_ocr2", "falcon", "git", "gpt_neo", "gptj"),
    *("sam", "sam_hq", "superglue", "unlimited_ocr"),
)


def register() -> None:
    """Make `attn_implementation="anyattn"` and `model.set_attn_implementation("anyattn")` work.

    Raises:
        ImportError: transformers is not installed, or is too old to have the attention and mask interfaces.

    Example:
        >>> import torch, anyattn
        >>> from transformers import AutoModel, GPT2Config
        >>> anyattn.hosts.transformers.register()
        >>> model = AutoModel.from_config(GPT2Config(n_layer=1, n_embd=48), attn_implementation="anyattn")
        >>> with torch.no_grad(), anyattn.audit() as audit:
        ...     output = model.eval()(torch.tensor([[1, 2, 3]]))
        >>> len(audit.calls)
        1
    """
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(_NAME, _attend)
    # Without this every mask would be None, and padded batches silently wrong.
    AttentionMaskInterface.register(_NAME, _make_mask)
    for family in _WITH_CLASS_TABLES:
        # A family that this release lacks or cannot import must not stop the others.
        with contextlib.suppress(Exception):
            code = importlib.import_module(f"transformers.models.{family.removesuffix('_vision')}.modeling_{family}")
            for name, table in vars(code).items():
                if name.endswith("_ATTENTION_CLASSES"):
                    table[_NAME] = functools.partial(_refuse, f"some layers of {family}")


def _refuse(subject: str, *_: Any, **__: Any) -> NoReturn:
    raise ValueError(
        f'attn_implementation is "{_NAME}", but {subject} do not use transformers\' attention interface; load this '
        "model without it, and use anyattn.patch()"
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _convention(module_name: str) -> str:
    """What a family of models was written for: "fused" attention, "eager" attention alone, or its "own" code.

    transformers loads any model under any registered name, and checks none of this.
    """
    if module_name not in _conventions:
        code = sys.modules.get(module_name.replace(".configuration_", ".modeling_"))
        convention = _convention_of(vars(code) if code else {})
        if convention == "fused" and module_name.rpartition(".")[0].rpartition(".")[2] in _WRONG_FLAGS:
            convention = "eager"
        _conventions[module_name] = convention
    return _conventions[module_name]


def _convention_of(names: dict[str, Any]) -> str:
    models = [item for item in names.values() if isinstance(item, type) and hasattr(item, "_supports_sdpa")]
    # A family with no attention class only wraps others, such as a vision and a language model.
    if not models or not any(name.endswith("Attention") for name in names):
        return "fused"
    if "ALL_ATTENTION_FUNCTIONS" not in names:
        return "own"
    fused = any(getattr(model, flag, False) for model in models for flag in ("_supports_sdpa", "_supports_flash_attn"))
    return "fused" if fused else "eager"


def _make_mask(*arguments: Any, **keywords: Any) -> Any:
    from transformers.masking_utils import eager_mask, sdpa_mask

    config = keywords.get("config")
    convention = _convention(type(config).__module__)
    if convention == "own":
        _refuse(f"the models of {type(config).__name__}")
    if _shares_keys(config) and keywords["q_length"] > 1:
        # Gemma 4 keeps only the last queries in the layers that share keys, unless the name is "sdpa". With no mask,
        # `_attend` can place them only if they are causal and end where the keys end.
        keywords["allow_is_bidirectional_skip"] = False
        if keywords["q_length"] != keywords["kv_length"]:
            keywords["allow_is_causal_skip"] = False
    if convention != "fused":
        return eager_mask(*arguments, **keywords)
    if arguments or not _may_have_pattern(keywords):
        return sdpa_mask(*arguments, **keywords)

    # With a function that hides nothing, this is one row for each batch entry, expanded. It is None if no mask is due.
    build: Any = functools.partial(sdpa_mask, **keywords)
    padding = build(mask_function=_every_key, use_vmap=False)
    if padding is None:
        return None
    pattern = pattern_of(keywords["mask_function"], padding, keywords["q_offset"], keywords["kv_offset"])
    if pattern is None:
        return build()
    if (given := keywords.get("attention_mask")) is not None:
        build = functools.partial(build, attention_mask=given.clone())  # The caller may reuse its own meanwhile.
    return lazy_mask(pattern, build, padding, is_shared=given is None and pattern.offsets is None)


def _may_have_pattern(keywords: dict[str, Any]) -> bool:
    """Finding one reads tensors on the host, which a tracer or a CUDA graph cannot do."""
    given = keywords.get("attention_mask")
    if is_traced(given) or is_transformed() or "mask_function" not in keywords:
        return False
    device = torch.device(keywords.get("device", "cpu"))
    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        return False
    # A static cache has its offset in a tensor. A decoding step's mask is one row anyway.
    sizes = [keywords.get(name) for name in ("batch_size", "q_length", "kv_length", "q_offset", "kv_offset")]
    if not all(isinstance(size, int) for size in sizes) or 0 in sizes[:3] or keywords["q_length"] == 1:
        return False
    return given is None or (given.dtype == torch.bool and given.dim() == 2)


def _every_key(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
    return key >= 0


def _shares_keys(config: Any) -> bool:
    return bool(getattr(getattr(config, "text_config", config), "num_kv_shared_layers", 0))


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    *,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    position_ids: Tensor | None = None,
    **_: Any,  # Windows are in the mask already.
) -> tuple[Tensor, None]:
    if block_indices is not None:
        raise ValueError('block_indices is a tensor, which anyattn does not take; use attn_implementation="sdpa"')
    if _convention(type(module).__module__) == "eager":
        is_causal = False  # Such a model puts causality in its mask, and need not keep the flag right.
    elif is_causal is None:
        is_causal = getattr(module, "is_causal", "CrossAttention" not in type(module).__name__)  # Mllama's has no flag.
    # A single query is a decoding step, which sees every key. Otherwise the diagonal is top-left, since the unused
    # slots of a static cache lie at the end. The `if` makes `torch.compile` turn a symbolic comparison into a bool.
    causal = False
    if is_causal and attention_mask is None and query.shape[2] > 1:
        causal = True

    keywords: dict[str, Any] = {"dropout_p": dropout, "scale": scaling, "enable_gqa": True}
    keywords |= {"softcap": softcap, "sinks": s_aux}
    batch, _heads, queries, _dim = query.shape
    packing = _own_packing(cu_seq_lens_q, position_ids, bool(is_causal), attention_mask is not None, query, key)
    pattern = None
    if position_bias is None and indices is None and sinks is None:
        if attention_mask is None and packing is not None:
            pattern = Pattern(right=0 if causal else None)
        else:
            pattern = _pattern_in(attention_mask, query, key, value, keywords)
    if pattern is not None and (packing is None or pattern.real_keys is None):
        if packing is not None:
            pattern = _pattern_calls.split_at(pattern, packing, batch, queries)
        return _pattern_calls.attend(pattern, query, key, value, keywords).contiguous(), None

    if isinstance(attention_mask, LazyMask):
        attention_mask = attention_mask.dense
    if packing is not None:
        attention_mask = _within(attention_mask, _pattern_calls.same_sequence(packing, batch, queries))
    if indices is not None and not _masks_top_k(type(module).__module__):
        attention_mask = _with_top_k(attention_mask, indices, key.shape[2])
    given = (query, key, value, _with_bias(attention_mask, position_bias, query.dtype))
    keywords["is_causal"] = causal
    if causal and _shares_keys(getattr(module, "config", None)) and query.shape[2] != key.shape[2]:
        keywords["align"] = "bottom_right"  # `_make_mask` gives these models a mask for a static cache.
    if sinks is None:
        output = attention(*given, **keywords)
    else:
        # These sinks are per query, (batch, heads, queries, 1). Adding one to the denominator scales its row like this.
        output, lse = attention(*given, **keywords, return_lse=True)
        output = (output * torch.sigmoid(lse.unsqueeze(3) - sinks)).to(output.dtype)
    return output.transpose(1, 2).contiguous(), None


def _own_packing(
    cu_seqlens: Tensor | None, position_ids: Tensor | None, is_causal: bool, has_mask: bool, query: Tensor, key: Tensor
) -> Tensor | None:
    """The offsets, if they are of this layer's tokens. A model also hands them to cross-attention and to its towers."""
    batch, _heads, tokens, _dim = query.shape
    if cu_seqlens is None or batch != key.shape[0] or tokens != key.shape[2]:
        return None
    offsets = torch.as_tensor(cu_seqlens, device=query.device).flatten()
    is_own = is_causal or (isinstance(position_ids, Tensor) and position_ids.shape[-1] == tokens)
    # The offsets of a padded batch may count only its real tokens, as FlashAttention's do.
    if is_own and (batch == 1 or not has_mask):
        return offsets
    # Only the count of tokens can tell, and reading it would synchronize. Offsets of 0 split nothing.
    return offsets * (offsets[-1:] == batch * tokens) if is_own or batch == 1 else None


def _pattern_in(
    mask: Tensor | None, query: Tensor, key: Tensor, value: Tensor, keywords: dict[str, Any]
) -> Pattern | None:
    if not isinstance(mask, LazyMask) or torch.compiler.is_compiling():
        return None
    fits = mask.shape == (query.shape[0], 1, query.shape[2], key.shape[2]) and mask.device == query.device
    if not fits or not query.shape[0] == key.shape[0] == value.shape[0]:
        return None
    pattern = mask.pattern(has_dropout=keywords["dropout_p"] > 0)
    return pattern and _pattern_calls.fastest_form(pattern, query, key, value, keywords)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _masks_top_k(module_name: str) -> bool:
    """Older releases put the top-k keys in the mask only under the names "eager" and "sdpa"."""
    return hasattr(sys.modules.get(module_name), "build_attention_mask_from_topk")


def _with_top_k(mask: Tensor | None, indices: Tensor, keys: int) -> Tensor:
    """`indices` is (batch, queries, k), and an entry that is out of range chooses nothing."""
    if indices.dim() != 3:
        raise ValueError(f'indices has shape {tuple(indices.shape)}, which anyattn does not take; use "eager"')
    places = indices.long().masked_fill((indices < 0) | (indices >= keys), keys)
    chosen = places.new_zeros(*places.shape[:2], keys + 1, dtype=torch.bool).scatter(2, places, True)[:, None, :, :keys]
    return _within(mask, chosen)


def _within(mask: Tensor | None, chosen: Tensor) -> Tensor:
    if mask is None:
        return chosen
    return mask & chosen if mask.dtype == torch.bool else mask.where(chosen, torch.finfo(mask.dtype).min)


def _with_bias(mask: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if mask is None:
        mask = bias
    elif bias is not None:
        mask = torch.where(mask, bias, -math.inf) if mask.dtype == torch.bool else bias + mask
    if mask is not None and mask.is_floating_point() and mask.dtype != dtype:
        return mask.float()
    return mask
