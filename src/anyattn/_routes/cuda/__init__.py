"""The `wgmma` and `mma` routes. They share all but their tiles and their forward kernel."""

from __future__ import annotations

from anyattn._routes.cuda import plans
from anyattn._routes.cuda.autograd import training_plan
from anyattn._routes.cuda.config import Variant, candidates, is_decoding, variant_for
from anyattn._routes.cuda.plans import Plan
from anyattn._routes.cuda.qat import qat_plan
from anyattn._routes.cuda.support import MAX_HEAD_DIM, refusal
from anyattn._spec.archs import Card
from anyattn._spec.call import Call

__all__ = ["MAX_HEAD_DIM", "Plan", "candidates", "is_decoding", "plan", "qat_plan", "refusal", "variant_for"]


def plan(call: Call, card: Card, variant: Variant) -> Plan:
    return (training_plan if call.needs_grad else plans.plan)(call, card, variant)
