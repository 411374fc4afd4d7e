"""Attention within a tolerance. `plan.py` has the order of its steps, and `docs/tolerance.md` the method."""

from anyattn._routes.cuda.tolerance.methods import Method, Tolerance, samples_for, variant_of
from anyattn._routes.cuda.tolerance.plan import tolerance_plan
from anyattn._routes.cuda.tolerance.report import figures_of

__all__ = ["Method", "Tolerance", "figures_of", "samples_for", "tolerance_plan", "variant_of"]
