"""The warning for GPUs whose fastest tensor cores an original may use, and anyattn's kernels do not."""

from __future__ import annotations

import functools
import warnings

import torch

from anyattn import _compat
from anyattn._spec.archs import Card


@functools.cache
def warn_on_its_gpus(project: str) -> None:
    # Asking for the GPU now would initialize CUDA, before the program has chosen its devices or forked.
    _compat.when_cuda_starts(functools.partial(_warn, project))


def _warn(project: str) -> None:
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        card = Card(gpu.name, (gpu.major, gpu.minor), gpu.multi_processor_count, None, torch.version.hip is not None)
        if card.supported and "tcgen05" in card.has:
            warnings.warn(
                f"anyattn: a stand-in takes the place of the installed {project}, whose kernels may be faster on "
                f"{card.name}: anyattn's do not use its tcgen05 tensor cores. `anyattn bench` times both",
                RuntimeWarning,
                stacklevel=1,
            )
            return
