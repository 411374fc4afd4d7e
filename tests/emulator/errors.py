"""What the emulator raises."""


class EmulationError(AssertionError):
    """A launch did what the card forbids or leaves undefined. It is no `KernelError`, so no fall-back hides it."""
