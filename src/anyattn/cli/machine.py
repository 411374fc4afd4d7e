"""The device that a command runs on, and the facts that every report starts with."""

from __future__ import annotations

import platform

import torch

import anyattn
from anyattn._core import choice
from anyattn._core.tuned import store
from anyattn._jit import devices
from anyattn._spec.archs import Card
from anyattn.cli.arguments import UsageError


def gpus() -> list[torch.device]:
    return [
        torch.device("cuda", index) for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    ]


def select_device(name: str | None) -> torch.device:
    """The named device, or else the first GPU or the CPU. A GPU is made current, as CUDA events and rivals expect."""
    present = {str(device): device for device in (*gpus(), torch.device("cpu"))}
    device = next(iter(present.values())) if name is None else present.get("cuda:0" if name == "cuda" else name)
    if device is None:
        raise UsageError(f"--device {name} is not one that can be used here; choose from {', '.join(present)}")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    return device


def card_of(device: torch.device) -> Card | None:
    found = devices.device_for(device)
    return None if found is None else found.card


def why_no_kernels(card: Card | None) -> str | None:
    """The reason and its remedy, or None if the kernels can run. With no GPU in use, it says why there is none."""
    if card is not None:
        return choice.why_no_kernels(card)
    if gpus():
        return "the kernels need an NVIDIA card: leave out --device cpu"
    if torch.version.cuda is None:
        return "this build of torch has no CUDA: if you have an NVIDIA card, install a CUDA build from pytorch.org"
    return f"torch sees no NVIDIA card: check CUDA_VISIBLE_DEVICES, and that the driver runs CUDA {torch.version.cuda}"


def tuning(card: Card | None) -> str:
    """A line that says which table of `anyattn tune` is in use, if any."""
    if card is None or card.target is None:
        return "none"
    table, fault = store.load(card)
    if table:
        return f"{store.path_for(card)} ({len(table)} cases)"
    return fault or "none; `anyattn tune` makes one"


def driver_cuda(device: torch.device) -> str | None:
    """The newest CUDA version that the driver runs."""
    found = devices.device_for(device)
    number = 0 if found is None else found.driver_version
    return f"{number // 1000}.{number % 1000 // 10}" if number else None


def versions() -> dict[str, str | None]:
    return {
        "anyattn": anyattn.__version__,
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        "rocm": torch.version.hip,
        "python": platform.python_version(),
        "system": f"{platform.system()} {platform.machine()}",
    }


def device_name(device: torch.device) -> str:
    card = card_of(device)
    return "CPU" if card is None else card.name


def headline(device: torch.device) -> str:
    return f"anyattn {anyattn.__version__}, torch {torch.__version__}, {device_name(device)}"


def report_header(device: torch.device) -> dict[str, object]:
    return {"versions": versions(), "device": str(device), "device_name": device_name(device)}
