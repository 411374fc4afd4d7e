"""The tables that `anyattn tune` saves: their format, where they lie, and what they say of a call."""
