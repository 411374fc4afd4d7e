"""The hardware's layouts and its tensor cores' arithmetic, in torch and without the emulator's code."""

from __future__ import annotations

import itertools
from typing import NamedTuple

import torch

E4M3 = torch.float8_e4m3fn


def left_registers(a: torch.Tensor) -> torch.Tensor:
    """(..., 16 rows, 32 bytes) as the words (..., lane, register)."""
    words = a.contiguous().view(torch.int32).reshape(-1, 2, 8, 2, 4)
    return torch.einsum("wrgkt->wgtkr", words).reshape(-1, 32, 4).contiguous()


def right_registers(b: torch.Tensor) -> torch.Tensor:
    """(..., 8 columns, 32 bytes) as the words (..., lane, register)."""
    words = b.contiguous().view(torch.int32).reshape(-1, 8, 2, 4)
    return torch.einsum("wgkt->wgtk", words).reshape(-1, 32, 2).contiguous()


def sum_registers(sums: torch.Tensor) -> torch.Tensor:
    """(..., 16 rows, columns) as (warp, lane, element)."""
    columns = sums.shape[-1]
    return torch.einsum("wrgntj->wgtnrj", sums.reshape(-1, 2, 8, columns // 8, 4, 2)).reshape(-1, 32, columns // 2)


def sum_matrix(registers: torch.Tensor) -> torch.Tensor:
    """The inverse of `sum_registers`."""
    columns = 2 * registers.shape[-1]
    return torch.einsum("wgtnrj->wrgntj", registers.reshape(-1, 8, 4, columns // 8, 2, 2)).reshape(-1, 16, columns)


def swizzled(rows: torch.Tensor, first_line: int = 0) -> torch.Tensor:
    """The bytes (..., rows, width) as they lie in shared memory from the start of that line of 128 bytes."""
    chunks = rows.shape[-1] // 16
    lines = rows.reshape(*rows.shape[:-2], -1, 8, 16)
    line = torch.arange(lines.shape[-3])[:, None]
    return lines[..., line, torch.arange(8) ^ (first_line + line) % chunks, :].flatten(-3)


class Adder(NamedTuple):
    """A tensor core adds `group` exact products and the old sum at once, as multiples of a unit that lies
    `fraction_bits` below the largest exponent. It truncates each term, and an fp32 total to `result_bits`."""

    group: int
    fraction_bits: int
    result_bits: int

    def product(self, a: torch.Tensor, b: torch.Tensor, sums: torch.Tensor) -> torch.Tensor:
        """`sums + a @ b.mT`, for finite values."""
        for a_part, b_part in zip(a.split(self.group, -1), b.split(self.group, -1), strict=True):
            terms = _terms(a_part.double(), b_part.double(), sums.double())
            # A product is not normalized first: its exponent is the sum of its factors'.
            top = _terms(_power(a_part), _power(b_part), _power(sums.float())).amax(-1, keepdim=True)
            total = _truncate(terms, top * 2.0**-self.fraction_bits).sum(-1)
            if sums.dtype == torch.float16:
                sums = _round_to_f16(total)
            else:
                sums = _truncate(total, _power(total) * 2.0**-self.result_bits).float()
        return sums


def likeliest_adders(got: torch.Tensor, a: torch.Tensor, b: torch.Tensor, sums: torch.Tensor) -> str:
    """For a card that disagrees with the emulator: the adders that explain most of its results."""
    adders = [Adder(*shape) for shape in itertools.product((8, 16, 32), (12, 13, 14, 23, 24, 25, 26), (13, 14, 23))]
    shares = {adder: float((adder.product(a, b, sums) == got).double().mean()) for adder in adders}
    return ", ".join(f"{adder} gives {shares[adder]:.1%}" for adder in sorted(shares, key=shares.get)[:-4:-1])


def product_via_f16(a: torch.Tensor, b: torch.Tensor, sums: torch.Tensor) -> torch.Tensor:
    """What the assembler makes of an e4m3 mma on Hopper: the low halves of all words go first."""
    order = torch.argsort(torch.arange(32) // 2 % 2, stable=True)
    return sums + Adder(16, 25, 23).product(a.half()[..., order], b.half()[..., order], torch.zeros_like(sums))


def plain_product(a: torch.Tensor, b: torch.Tensor, sums: torch.Tensor) -> torch.Tensor:
    """`sums + a @ b.mT`, rounded once. Integers wrap around."""
    total = _terms(a.double(), b.double(), sums.double()).sum(-1)
    return (total if sums.is_floating_point() else total.long()).to(sums.dtype)


def largest_term(a: torch.Tensor, b: torch.Tensor, sums: torch.Tensor) -> torch.Tensor:
    return _terms(a.double(), b.double(), sums.double()).abs().amax(-1)


def _terms(a: torch.Tensor, b: torch.Tensor, sums: torch.Tensor) -> torch.Tensor:
    return torch.cat([a[..., :, None, :] * b[..., None, :, :], sums[..., None]], -1)


def _power(x: torch.Tensor) -> torch.Tensor:
    """Two to the exponent with which x is stored, and 0 for 0."""
    values = x.double()
    power = torch.exp2(torch.frexp(values).exponent.double() - 1).clamp(min=torch.finfo(x.dtype).smallest_normal)
    return power * (values != 0)


def _truncate(x: torch.Tensor, unit: torch.Tensor) -> torch.Tensor:
    return torch.where(unit == 0, x, (x / unit).trunc() * unit) + 0.0


def _round_to_f16(x: torch.Tensor) -> torch.Tensor:
    """torch's own conversion rounds twice, by way of fp32."""
    unit = _power(x).clamp(min=2.0**-14) * 2.0**-10
    return ((x / unit).round() * unit).half()
