"""Pretrained models from the Hugging Face hub, or from its cache."""

import functools
from pydoc_data.topics import topics
from unittest import mock

import pytest
import torch
import torch.nn.functional as F


def load(kind, name, **options):
    """`kind.from_pretrained`, or a skip. The cache is tried first, since asking the hub takes longer than the test."""
    try:
        return kind.from_pretrained(name, local_files_only=True, **options)
    except (OSError, ValueError):  # A tokenizer raises the second if only its model is cached.
        pass
    try:
        return kind.from_pretrained(name, **options)
    except OSError as error:
        pytest.skip(f"{name} is not cached, and the Hugging Face hub cannot be reached: {str(error).splitlines()[0]}")


@functools.cache
def pythias_last_layer():
    """Its queries share a large offset, and a few channels of Q and K dwarf the rest."""
    transformers, name = pytest.importorskip("transformers"), "EleutherAI/pythia-14m"
    model = load(transformers.AutoModel, name, attn_implementation="sdpa", dtype=torch.float32)
    text = " ".join(word for topic in ("objects", "execmodel", "types") for word in topics[topic].split())
    # AutoTokenizer would make do with an empty vocabulary.
    tokens = load(transformers.PreTrainedTokenizerFast, name)(text, return_tensors="pt").input_ids[:, :1024]
    with (
        torch.no_grad(),
        mock.patch.object(F, "scaled_dot_product_attention", wraps=F.scaled_dot_product_attention) as spy,
    ):
        model(tokens)
    return spy.call_args.args[:3]
