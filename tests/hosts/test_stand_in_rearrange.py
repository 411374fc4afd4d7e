"""`flash_attn.bert_padding.rearrange`, against einops."""

import pytest
import torch

from anyattn.hosts.stand_ins.rearranging import rearrange

einops = pytest.importorskip("einops")


@pytest.mark.parametrize(
    ("shape", "pattern", "lengths"),
    [
        ((2, 3, 4, 5), "b s ... -> (b s) ...", {}),
        ((2, 3), "b s ... -> (b s) ...", {}),
        ((3, 2, 4, 1), "c b s ... -> (b s) c ...", {}),
        ((6, 4, 5), "(b s) ... -> b s ...", {"b": 2}),
        ((2, 3, 4), "b ... -> b (...)", {}),
        ((2,), "b ... -> b (...)", {}),
        ((2, 3, 24), "... (three h d) -> three ... h d", {"three": 3, "d": 4}),
        ((2, 3, 4, 5), "b ... d->(d ...) b", {}),
        ((2, 1, 3, 1), "a 1 b () -> 1 b () a", {}),
        ((0, 6), "n (h d) -> h n d", {"h": 2}),
        ((), "-> 1", {}),
    ],
)
def test_it_agrees_with_einops(shape, pattern, lengths):
    tensor = torch.randn(shape)
    assert torch.equal(rearrange(tensor, pattern, **lengths), einops.rearrange(tensor, pattern, **lengths))


def test_a_list_is_stacked():
    tensors = [torch.randn(2, 3) for _ in range(4)]
    assert torch.equal(rearrange(tensors, "n a b -> a (n b)"), torch.cat(tensors, 1))


@pytest.mark.parametrize(
    ("pattern", "lengths", "message"),
    [
        ("a b", {}, "must be like"),
        ("a (b -> a b", {}, "must be like"),
        ("a b -> a", {}, "each axis once"),
        ("a a -> a a", {}, "each axis once"),
        ("a b -> a b b", {}, "each axis once"),
        ("a ... -> a", {}, "each axis once"),
        ("a 6 -> 6 a", {}, "no number but 1"),
        ("a b c -> c b a", {}, "for each dimension"),
        ("a b c ... -> c b a ...", {}, "for each dimension"),
        ("a (b c) -> a b c", {}, "all but one of b, c"),
        ("a (b c) -> a b c", {"b": 4}, "cannot have 6"),
        ("a 1 -> a", {}, "cannot have 6"),
        ("a b -> b a", {"c": 2}, "c has a length"),
    ],
)
def test_a_pattern_that_does_not_fit_is_refused(pattern, lengths, message):
    with pytest.raises(ValueError, match=message):
        rearrange(torch.zeros(2, 6), pattern, **lengths)
