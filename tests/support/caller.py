"""Makes inputs for a target, calls anyattn's public functions on it and judges what comes back."""

import contextlib
import itertools
import math

import torch

import anyattn
from support import limits, nvfp4_reference, reference


@contextlib.contextmanager
def poisoned_allocations():
    """In this block `torch.empty` and its kin hold NaN, so that a missed write or an early read shows."""
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("warn")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(before)


class Caller:
    def __init__(self, name, place, precision, dtype, programs):
        self.name, self.place, self.precision, self.dtype = name, place, precision, dtype
        self.programs = programs
        """The kernels that this test's calls have used."""
        self.device = torch.device("cuda" if place.on_gpu else "cpu")
        self.lossy = not limits.runs_exact(precision, dtype)
        self.limit = limits.fixed_limit(precision, dtype)
        lacks_shared_memory = (place.card, precision, dtype) == ("7.5", "exact", torch.float32)
        self.largest_size = 128 if precision == "fp4" else 160 if lacks_shared_memory else 256
        self.generator = torch.Generator(self.device).manual_seed(0)

    def randn(self, *shape, dtype=None):
        return torch.randn(shape, generator=self.generator, device=self.device, dtype=dtype or self.dtype)

    def chance(self, probability, *shape):
        return torch.rand(shape, generator=self.generator, device=self.device) < probability

    def integers(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.device)

    def floats(self, first, last, count):
        return torch.linspace(first, last, count, device=self.device)

    def positions(self, count):
        return torch.arange(count, device=self.device)

    def spread_rows(self, queries, count=256):
        """Rows from the first to the last, for a case too large to check whole."""
        return self.positions(count) * (queries - 1) // (count - 1)

    def inputs(self, queries=150, keys=210, *, batch=2, heads=3, key_heads=None, size=64, value_size=None):
        key_heads = key_heads or heads
        return (
            self.randn(batch, heads, queries, size),
            self.randn(batch, key_heads, keys, size),
            self.randn(batch, key_heads, keys, value_size or size),
        )

    def packed_inputs(self, queries, keys, *, heads=4, key_heads=None, size=64, value_size=None, spare=0):
        """`varlen_attention`'s seven arguments for sequences of these lengths, and `spare` tokens after the last."""
        key_heads = key_heads or heads
        return (
            self.randn(sum(queries) + spare, heads, size),
            self.randn(sum(keys) + spare, key_heads, size),
            self.randn(sum(keys) + spare, key_heads, value_size or size),
            self.integers([0, *itertools.accumulate(queries)]),
            self.integers([0, *itertools.accumulate(keys)]),
            max(queries),
            max(keys),
        )

    def blocks(self, queries, keys, size, leading=(2, 3), **sizes):
        """Lists in no order, with counts from 0 to all and junk past them. `sizes` are plain lists."""
        lists, key_tiles = (*leading, -(-queries // size)), -(-keys // size)
        indices = self.randn(*lists, key_tiles, dtype=torch.float32).argsort(-1).int()
        counts = (-1 - self.positions(math.prod(lists))).remainder(key_tiles + 1).view(lists).int()
        junk = self.integers([-1, 2**31 - 1, key_tiles, -(2**31), 0])[self.positions(key_tiles) % 5]
        indices = indices.where(self.positions(key_tiles) < counts[..., None], junk)
        return anyattn.Blocks(indices, counts, size=size, **{name: self.integers(sizes[name]) for name in sizes})

    def attention(self, *arguments, **keywords):
        return self._call(anyattn.attention, arguments, keywords)

    def varlen_attention(self, *arguments, **keywords):
        return self._call(anyattn.varlen_attention, arguments, keywords)

    def _call(self, function, arguments, keywords):
        # The poison comes with deterministic mode, which would change which of torch's GPU kernels run.
        poisonable = self.place.runs_kernels or not self.place.on_gpu
        with poisoned_allocations() if poisonable else contextlib.nullcontext():
            return function(*arguments, precision=self.precision, **keywords)

    def check(self, *arguments, return_lse=True, slack=1, pooled=True, rows=None, **keywords):
        """Calls `attention`, or with seven arguments `varlen_attention`, and judges the result. Returns its error."""
        call = self.varlen_attention if _packed(arguments) else self.attention
        result = call(*arguments, return_lse=return_lse, **keywords)
        if self.precision == "fp4":
            self.judge_by_recipe(result, *arguments, rows=rows, **keywords)
        return self.judge(result, *arguments, slack=slack, pooled=pooled, rows=rows, **keywords)

    def judge_by_recipe(self, result, *arguments, rows=None, **keywords):
        """fp4's own limit is wide enough to hide a fault, but its rounding is fixed, and so can be followed."""
        output, lse = _of_rows(result, rows)
        compute = nvfp4_reference.varlen_attention if _packed(arguments) else nvfp4_reference.attention
        want, want_lse = compute(*arguments, rows=rows, **keywords)
        limits.assert_output_within(output, want, limits.RECIPE_LIMIT)
        if lse is not None:
            limits.assert_lse_within(lse, want_lse, limits.RECIPE_LIMIT)

    def judge(self, result, *arguments, slack=1, pooled=True, each_row=True, rows=None, **keywords):
        """Holds an output, or an output and an LSE, against the reference for these arguments. Returns the error."""
        output, lse = _of_rows(result, rows)
        assert (output.dtype, output.device.type) == (self.dtype, self.device.type)
        keywords["rows"] = rows
        if pooled:
            limits.assert_pooled(output)

        compute = reference.varlen_attention if _packed(arguments) else reference.attention
        want, want_lse = compute(*arguments, **keywords)

        def torch_output():
            return compute(*arguments, arithmetic=reference.as_torch_does, **keywords)[0]

        error = limits.assert_output_within(
            output, want, slack * self.limit, torch_output=None if self.lossy else torch_output, each_row=each_row
        )
        limits.assert_nowhere((want == 0).all(-1, keepdim=True) & (output != 0), output, "a row with no keys is not 0")
        if lse is not None:
            limits.assert_lse_within(lse, want_lse, slack * self.limit)
        return error


def _packed(arguments):
    return len(arguments) == 7


def _of_rows(result, rows):
    """The output and the LSE, if there is one."""
    pair = result if isinstance(result, tuple) else (result, None)
    return pair if rows is None else [None if x is None else x[:, :, rows] for x in pair]


class Sweep:
    """Runs all of a test's cases even if some fail, and then reports those together: `with sweep.case(name):`."""

    def __init__(self):
        self.cases, self.failures = 0, []

    @contextlib.contextmanager
    def case(self, name):
        self.cases += 1
        try:
            yield
        except AssertionError as failure:
            self.failures.append(f"{name}: {failure}")
        except Exception as error:
            raise RuntimeError(f"in case {name}") from error

    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        if kind is None and self.failures:
            raise AssertionError("\n".join([f"{len(self.failures)} of {self.cases} cases failed", *self.failures[:12]]))
