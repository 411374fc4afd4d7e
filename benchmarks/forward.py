"""Measures the forward pass at the shapes of real models, against the floors that anyattn aims to keep on Hopper.

    python benchmarks/forward.py               all of them
    python benchmarks/forward.py llama fp8     those whose names contain any of these words

The options, the table and the exit status are those of targets.py. docs/performance.md says which floors are missed.
"""

from __future__ import annotations

import sys

from targets import at_least, main, speedup

from anyattn.cli.shapes import PRESETS, Shape

# The shape, the forced route, and the floors of `exact` and `fp8`.
MODELS = {
    "wan": (PRESETS["wan"], None, 1.25, 1.72),
    "32768": (Shape.of(1, 12, 32768, 128), None, 1.1, 1.5),
    "cogvideox": (Shape.of(1, 48, 17776, 64), None, 1.35, 1.7),
    "flux": (Shape.of(1, 24, 4608, 128), None, 1.07, 1.3),
    "sdxl": (Shape.of(2, 10, 4096, 64), "wgmma", 1.0, 1.12),
    "causal": (Shape.of(2, 24, 4096, 128, causal=True), None, 1.26, 1.35),
    "llama": (Shape.of(1, 32, 8192, 128, key_heads=8, causal=True), None, 1.3, 1.55),
    "256": (Shape.of(2, 8, 8192, 256, causal=True), None, 1.36, 1.6),
    "sparse": (PRESETS["sparse-128"], None, 1.68, 2.3),
    "short": (Shape.of(1, 24, 1024, 128), None, 0.95, 0.95),
}
TARGETS = [
    *(
        at_least(floor, f"{name}-{precision}", route, speedup, shape, precision)
        for name, (shape, route, *floors) in MODELS.items()
        for precision, floor in zip(("exact", "fp8"), floors, strict=True)
    ),
    *(
        at_least(floor, f"mma/{name}-{precision}", "mma", speedup, MODELS[name][0], precision, flash=True)
        for name in ("flux", "sdxl", "cogvideox")
        for precision, floor in (("exact", 1.0), ("fp8", 1.2))
    ),
]

if __name__ == "__main__":
    sys.exit(main(table=TARGETS, about=__doc__))
