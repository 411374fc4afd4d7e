"""What the tests share: targets, references, limits, and drivers of other programs."""
