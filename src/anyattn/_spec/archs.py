"""What anyattn knows of a card. `Card` holds what the machine reports; the rest follows from it."""

from __future__ import annotations

from dataclasses import dataclass

Version = tuple[int, int]

_SHARED_KIB = {(8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227, (11, 0): 227}
_LEAST_SHARED_KIB = 99
_FIRST_NVRTC = {(10, 0): (12, 8), (10, 3): (12, 9), (11, 0): (13, 0), (12, 0): (12, 8), (12, 1): (12, 9)}
_KNOWN = ((8, 0), (8, 6), (8, 7), (8, 9), (9, 0), *_FIRST_NVRTC)
_WITH_OWN_INSTRUCTIONS = ((9, 0), (12, 0), (12, 1))


@dataclass(frozen=True)
class Card:
    name: str
    capability: Version
    multiprocessors: int
    nvrtc: Version | None
    """The version of the compiler at hand, or None without one."""
    rocm: bool = False

    @property
    def supported(self) -> bool:
        """Whether the card has the instructions that the kernels need."""
        return not self.rocm and self.capability >= (8, 0)

    @property
    def measured(self) -> bool:
        """Whether the kernels have been tested and timed on this kind of card."""
        return self.supported and self.capability == (9, 0)

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one block may have."""
        return 1024 * _SHARED_KIB.get(self.capability, _LEAST_SHARED_KIB)

    @property
    def target(self) -> str | None:
        """What to compile for, or None if the compiler at hand has nothing that loads on this card."""
        if not self.supported or self.nvrtc is None:
            return None
        major = self.capability[0]
        usable = [
            known
            for known in _KNOWN
            if known[0] == major and known <= self.capability and _FIRST_NVRTC.get(known, (12, 0)) <= self.nvrtc
        ]
        if not usable:
            return None
        # A plain cubin also loads on a higher minor version; one with the suffix only on its own.
        best = max(usable)
        return f"sm_{major}{best[1]}" + ("a" if best == self.capability and best in _WITH_OWN_INSTRUCTIONS else "")
