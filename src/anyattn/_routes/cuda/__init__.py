"""The `wgmma` and `mma` routes. They differ only in their tile tables and their main loops.

`support.py` says which calls they take, `config.py` what their kernels are compiled for, and `forward.py`,
`backward.py` and `qat.py` which launches a call needs. Planning touches neither a tensor nor the GPU.
"""

from anyattn._routes.cuda.autograd import TrainingRunner, backward_runner, plans_for
from anyattn._routes.cuda.config import Variant, candidates, is_decoding, variant_for
from anyattn._routes.cuda.pages import route_for_pages
from anyattn._routes.cuda.plan import Plan, programs_of
from anyattn._routes.cuda.qat import qat_passes, qat_plans
from anyattn._routes.cuda.runners import runner_for
from anyattn._routes.cuda.support import MAX_HEAD_DIM, refusal

__all__ = [
    "MAX_HEAD_DIM",
    "Plan",
    "TrainingRunner",
    "Variant",
    "backward_runner",
    "candidates",
    "is_decoding",
    "plans_for",
    "programs_of",
    "qat_passes",
    "qat_plans",
    "refusal",
    "route_for_pages",
    "runner_for",
    "variant_for",
]
