"""`python -m xformers.info`, in the form that install scripts read."""

from __future__ import annotations

import importlib.util

import torch

from anyattn.hosts.stand_ins.catalogue import CATALOGUE
from anyattn.hosts.stand_ins.xformers_operators import BwOp, FwOp


def print_info() -> None:
    operators = [f"memory_efficient_attention.{operator.NAME}" for operator in (FwOp, BwOp)]
    facts = dict.fromkeys([*operators, "indexing.scaled_index_addF", "indexing.index_select"], "available")
    facts["is_triton_available"] = str(importlib.util.find_spec("triton") is not None)
    facts["pytorch.version"] = torch.__version__
    facts["pytorch.cuda"] = "available" if torch.cuda.is_available() else "not available"
    if torch.cuda.is_available():
        facts["gpu.compute_capability"] = "{}.{}".format(*torch.cuda.get_device_capability())
        facts["gpu.name"] = torch.cuda.get_device_name()
    facts["build.info"] = "none: anyattn stands in, and compiles its kernels at their first use"
    print("xFormers", CATALOGUE["xformers"].packages["xformers"].version)
    for name, fact in facts.items():
        print(f"{name + ':':<50} {fact}")


if __name__ == "__main__":
    print_info()
