"""One row for each compute capability. No other file compares a capability: they ask a `Card` what it has."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass

Version = tuple[int, int]


@dataclass(frozen=True)
class Arch:
    capability: Version
    first_nvrtc: Version
    smem_kib: int
    """The most shared memory that one CTA may have."""
    has: frozenset[str] = frozenset()
    """What anyattn may use beyond the instructions of Ampere:

    - "fast_f16_accum": an MMA runs twice as fast with an f16 accumulator as with an fp32 one.
    - "fp8_mma": `mma.sync` takes e4m3 natively, with an f16 accumulator.
    - "block_scaled_mma": `mma.sync` takes e2m1 and e4m3 with block scales.
    - "tma": the `mma` loop can load K and V by TMA.
    - "dependent_launch": a call's kernels may overlap by programmatic dependent launch.
    - "tcgen05": tensor cores that torch's kernels use and anyattn's do not.
    """
    lacks: frozenset[str] = frozenset()
    """What it does not have of Ampere's:

    - "cp_async": the `mma` loop then loads K and V through registers, and there are no backward kernels.
    - "bf16_mma": bf16 is then scaled into f16, and torch has no fused kernel for it.
    """
    without_tensor_cores: str | None = None
    """A pattern for the names of GPUs that report this capability and run `mma.sync` slower than plain arithmetic."""
    routes: tuple[str, ...] = ("mma",)
    """Its kernel routes, the fastest first."""
    verified: bool = False
    """Whether the tests have run on such a GPU. On the others each kernel checks itself at its first use."""
    speedups: Mapping[int, Mapping[str, float]] | None = None
    """Torch's time over ours for long bf16 sequences, by padded head dim and precision. None until it is timed."""
    tma_default: bool = False
    """Whether the `mma` loop is known to be faster with TMA. Elsewhere only `anyattn tune` chooses it."""

    @property
    def needs_own_target(self) -> bool:
        """Whether it has instructions that compile only for a target with the suffix `a`."""
        return "wgmma" in self.routes or "block_scaled_mma" in self.has


# `benchmarks/sweep.py --forced` gives these figures.
_HOPPER_SPEEDUPS = {
    32: {"exact": 1.15, "int8": 1.1, "fp8": 1.5},
    64: {"exact": 1.23, "int8": 1.13, "fp8": 1.57},
    96: {"exact": 1.3, "int8": 1.3, "fp8": 1.75},
    128: {"exact": 1.16, "int8": 1.1, "fp8": 1.55},
    160: {"exact": 1.3, "int8": 1.42, "fp8": 1.6},
    192: {"exact": 1.0, "int8": 1.3, "fp8": 1.5},
    224: {"exact": 0.96, "int8": 1.19, "fp8": 1.5},
    256: {"exact": 1.17, "int8": 1.19, "fp8": 1.5},
}
_RTX_50 = frozenset({"fast_f16_accum", "fp8_mma", "block_scaled_mma", "tma"})

ARCHS = {
    arch.capability: arch
    for arch in (
        Arch(
            (7, 5),
            first_nvrtc=(12, 0),
            smem_kib=64,
            has=frozenset({"fast_f16_accum"}),
            lacks=frozenset({"cp_async", "bf16_mma"}),
            without_tensor_cores=r"\b(GTX 16\d\d|MX ?\d{3}|T\d{3,4}|CMP 30HX)",
        ),
        Arch((8, 0), first_nvrtc=(12, 0), smem_kib=163),
        Arch((8, 6), first_nvrtc=(12, 0), smem_kib=99, has=frozenset({"fast_f16_accum"})),
        Arch((8, 7), first_nvrtc=(12, 0), smem_kib=163),
        Arch((8, 9), first_nvrtc=(12, 0), smem_kib=99, has=frozenset({"fast_f16_accum", "fp8_mma"})),
        Arch(
            (9, 0),
            first_nvrtc=(12, 0),
            smem_kib=227,
            has=frozenset({"tma", "dependent_launch"}),
            routes=("wgmma", "mma"),
            verified=True,
            speedups=_HOPPER_SPEEDUPS,
            tma_default=True,
        ),
        Arch((10, 0), first_nvrtc=(12, 8), smem_kib=227, has=frozenset({"tcgen05"})),
        Arch((10, 3), first_nvrtc=(12, 9), smem_kib=227, has=frozenset({"tcgen05"})),
        Arch((11, 0), first_nvrtc=(13, 0), smem_kib=227),
        Arch((12, 0), first_nvrtc=(12, 8), smem_kib=99, has=_RTX_50),
        Arch((12, 1), first_nvrtc=(12, 9), smem_kib=99, has=_RTX_50),
    )
}
_FIRST_NVRTC_WITH_FP8_MMA = (12, 8)  # Older ones have only the fp32 accumulator, at half the rate of int8.
_SMEM_KIB_WITHOUT_A_ROW = 99


def dotted(version: Version) -> str:
    return "{}.{}".format(*version)


def capabilities_where(condition: Callable[[Arch], bool]) -> str:
    """For a message, as in "12.0 or 12.1"."""
    return " or ".join(dotted(arch.capability) for arch in ARCHS.values() if condition(arch))


@dataclass(frozen=True)
class Card:
    """One GPU and the compiler at hand, as the machine reports them."""

    name: str
    capability: Version
    multiprocessors: int
    nvrtc: Version | None
    """The compiler's version, or None without one."""
    rocm: bool = False

    @property
    def supported(self) -> bool:
        """Whether the GPU has the instructions that the kernels need."""
        return not self.rocm and self.capability >= min(ARCHS) and not self.lacks_tensor_cores

    @functools.cached_property
    def lacks_tensor_cores(self) -> bool:
        """Only its name tells such a GPU from the others of its capability."""
        pattern = self.arch.without_tensor_cores
        return pattern is not None and re.search(pattern, self.name) is not None

    @functools.cached_property
    def arch(self) -> Arch:
        """A capability without a row gets what all rows of its major version have, and the least shared memory."""
        if self.capability in ARCHS and not self.rocm:
            return ARCHS[self.capability]
        flags = [arch.has for arch in self._same_major()]
        common = frozenset.intersection(*flags) - {"block_scaled_mma"} if flags else frozenset()
        return Arch(self.capability, (0, 0), _SMEM_KIB_WITHOUT_A_ROW, common)

    @functools.cached_property
    def has(self) -> frozenset[str]:
        """Those of its row's flags that the compiler at hand can use."""
        nvrtc, flags = self.nvrtc or (0, 0), self.arch.has
        if nvrtc < self.arch.first_nvrtc:
            flags -= {"block_scaled_mma"}
        return flags - {"fp8_mma"} if nvrtc < _FIRST_NVRTC_WITH_FP8_MMA else flags

    @property
    def shared_bytes(self) -> int:
        return 1024 * self.arch.smem_kib

    @functools.cached_property
    def target(self) -> str | None:
        """What to compile for, or None if the compiler at hand has nothing that loads on this GPU."""
        if not self.supported or self.nvrtc is None:
            return None
        usable = [
            arch.capability
            for arch in self._same_major()
            if arch.capability <= self.capability and arch.first_nvrtc <= self.nvrtc
        ]
        if not usable:
            return None
        # A plain cubin also loads on a higher minor version. One with the suffix loads only on its own.
        best = max(usable)
        return "sm_{}{}".format(*best) + ("a" if best == self.capability and self.arch.needs_own_target else "")

    def _same_major(self) -> list[Arch]:
        return [arch for arch in ARCHS.values() if arch.capability[0] == self.capability[0]]
