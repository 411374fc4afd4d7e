"""Decides whether an instruction's results agree."""

import pytest

from emulator import CARDS, EmulatedDevice

from .comparison import EXACT, mismatch


class Judge:
    """Without a card, holds the emulator to the formula. With one, holds the card to the emulator."""

    def __init__(self, card_device=None, emulated="9.0", edit=None):
        self.card_device = card_device
        self.emulator = EmulatedDevice(CARDS[emulated], edit=edit)
        self.faults = []

    def compare(self, run, formula, *, bound=EXACT, card_bound=EXACT, inputs=None, case="result", hint=None):
        """`run` takes a device, and `hint` a wrong result. A mismatch is only noted, so a test reports all cases."""
        # The emulator goes first, since a stray access on the card would spoil every later test.
        emulated = run(self.emulator)
        if self.card_device:
            title, got, wanted, bound = "card against emulator", run(self.card_device), emulated, card_bound
        else:
            title, got, wanted = "emulator against formula", emulated, formula
        if fault := mismatch(got, wanted, bound, inputs):
            self.faults.append(f"{case}, {title}: {fault}" + (f"\n  {hint(got)}" if hint else ""))

    def conclude(self):
        if self.faults:
            headlines = [fault.splitlines()[0] for fault in self.faults[3:]]
            pytest.fail("\n".join(self.faults[:3] + headlines), pytrace=False)

    def check(self, *arguments, **options):
        self.compare(*arguments, **options)
        self.conclude()
