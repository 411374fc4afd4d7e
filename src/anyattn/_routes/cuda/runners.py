"""Which runner a call's loaded plans get."""

from __future__ import annotations

from anyattn._routes.cuda.autograd import TrainingRunner
from anyattn._routes.cuda.packed_autograd import PackedRunner
from anyattn._routes.cuda.plan import LoadedPlan
from anyattn._spec.call import Call, Runner


def runner_for(call: Call, forward: LoadedPlan, launch_backward: LoadedPlan | None = None) -> Runner:
    if launch_backward is None and not call.dropout_p:
        return forward
    if launch_backward and call.sequences is not None and not (call.return_lse or call.has_sinks):
        return PackedRunner(call, forward, launch_backward)
    return TrainingRunner(call, forward, launch_backward)
