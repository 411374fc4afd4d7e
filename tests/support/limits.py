"""How far a result may lie from the float64 reference, and messages that say where it lay further."""

import math

import torch

LOSSY_LIMITS = {"fp16": 0.001, "int8": 0.013, "fp8": 0.041, "fp4": 0.21}
"""Relative L2 error. Written out here, so that no change to the package can loosen a test."""

RECIPE_LIMIT = 0.01
"""How far fp4 may lie from the torch definition of its recipe."""

POOLED_ROWS, POOLED_ELEMENTS = 256, 32768
"""The limits hold for error pooled over at least this much output."""

ONE_ROW = 10
"""How many times the limit a single row may be off. Pooling alone would hide one wrong row among thousands."""


def relative_error(got, want):
    difference = (got.double() - want).norm()
    return float((difference / want.norm()).where(difference != 0, 0))


def fixed_limit(precision, dtype):
    """The part of the limit that does not depend on torch's own error."""
    exact = max(torch.finfo(dtype).eps / 2, 3e-6)
    return exact if runs_exact(precision, dtype) else LOSSY_LIMITS[precision]


def runs_exact(precision, dtype):
    return precision == "exact" or (precision == "fp16" and dtype != torch.float32)


def assert_pooled(output):
    rows = output.numel() // output.shape[-1]
    too_small = f"this test needs more heads: {tuple(output.shape)} is too little output for the limits"
    assert rows >= POOLED_ROWS, too_small
    assert output.numel() >= POOLED_ELEMENTS, too_small


def assert_finite(got, what="output"):
    assert_nowhere(~got.isfinite(), got, f"the {what} is not finite")


def assert_nowhere(wrong, got, complaint):
    if wrong.any():
        places = wrong.nonzero()
        first = tuple(places[0].tolist())
        raise AssertionError(
            f"{complaint} in {len(places)} of {wrong.numel()} places of {tuple(wrong.shape)}: first at {first}, where "
            f"it is {got[first].tolist()}; all between {places.amin(0).tolist()} and {places.amax(0).tolist()}"
        )


def assert_same_bits(got, want, what="output"):
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    integers = {1: torch.int8, 2: torch.int16, 4: torch.int32}[got.element_size()]
    differs = got.view(integers) != want.view(integers)
    if differs.any():
        assert_nowhere(differs, got, f"the {what} differs, by {relative_error(got, want.double()):.3g} in all,")


def assert_output_within(got, want, limit, *, torch_output=None, each_row=True):
    """With `torch_output`, a function, twice that result's error is allowed too. Returns the error."""
    assert got.shape == want.shape
    assert_finite(got)
    error = relative_error(got, want)

    sizes = want.norm(dim=-1)
    row_errors = (got.double() - want).norm(dim=-1) / sizes.clamp_min(sizes.square().mean().sqrt()).clamp_min(1e-300)
    worst = float(row_errors.max())
    # A row of a few elements is too noisy to be judged alone.
    needed = max(error, worst / ONE_ROW) if each_row and got.shape[-1] >= 16 else error

    if needed > limit and torch_output is not None:
        limit = max(limit, 2 * relative_error(torch_output(), want))
    if needed > limit:
        where = tuple(int(i) for i in torch.unravel_index(row_errors.argmax(), row_errors.shape))
        far = (row_errors > 3 * limit).nonzero()
        span = f", between {far.amin(0).tolist()} and {far.amax(0).tolist()}" if len(far) else ""
        gain = float((got.double() * want).sum() / want.square().sum())
        raise AssertionError(
            f"relative error {error:.4g}, limit {limit:.4g}, gain {gain:.5f}, shape {tuple(got.shape)}; row {where} is "
            f"the worst, at {worst:.4g} (limit {ONE_ROW * limit:.4g}), and starts {got[where][:3].tolist()} for "
            f"{want[where][:3].tolist()}; {len(far)} of {row_errors.numel()} rows are over 3 times the limit{span}"
        )
    return error


def assert_lse_within(got, want, limit):
    """An error of e in a score is one of e in the LSE and a relative one of e in its weight, so one limit does both."""
    assert (got.shape, got.dtype) == (want.shape, torch.float32)
    empty = want == -math.inf
    assert_nowhere(empty & (got != -math.inf), got, "the LSE of a row with no keys is not -inf")
    got, want = got.masked_fill(empty, 0), want.masked_fill(empty, 0)
    assert_finite(got, "LSE")
    difference = (got - want).abs()
    excess = difference / (limit + 2 * torch.finfo(torch.float32).eps * want.abs())
    typical, worst = float(excess.square().mean().sqrt()), float(excess.max())
    if typical > 2 or worst > ONE_ROW:
        where = tuple(int(i) for i in torch.unravel_index(excess.argmax(), excess.shape))
        raise AssertionError(
            f"the LSE is off by {typical:.3g} times {limit:.3g} in the mean (2 allowed), and by {worst:.3g} times "
            f"({ONE_ROW} allowed) at {where} of {tuple(got.shape)}: {float(got[where])} for {float(want[where])}"
        )
