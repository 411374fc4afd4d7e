"""The two nodes. Saved workflows store their ids, and their inputs by position: add a new input last, as optional."""

from __future__ import annotations

import logging
import math
from typing import Any

from anyattn._spec.precisions import PRECISIONS
from anyattn._spec.settings import check_one_of, check_tolerance
from anyattn.hosts import _adaptive
from anyattn.hosts.comfyui import override, prompt, report, steps

DISPLAY_NAMES = {"AnyattnPatch": "anyattn", "AnyattnReport": "anyattn report"}

_KEY = "anyattn"
_AUDITS = ("off", "calls", "calls and error")


def classes(command_line: report.CommandLine) -> dict[str, type]:
    """`command_line` runs `anyattn info`. It is passed in, as the commands lie in a layer above this one."""
    report_node = type("Report", (Report,), {"command_line": staticmethod(command_line)})
    return {"AnyattnPatch": Patch, "AnyattnReport": report_node}


class Patch:
    DESCRIPTION = "Runs this model's attention through anyattn, masked calls included."
    CATEGORY = "anyattn"
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        count = {"default": 0, "min": 0, "max": 10000}
        precision = "The coarsest arithmetic allowed. A finer one runs where it is faster, or the card has no other."
        audit = "Record each sampler's calls for the report node. It slows sampling a little."
        tau = (
            "Above 0, self-attention of 12,288 tokens or more skips the tiles that score low. Higher is faster and "
            "coarser; try 1.3. Exact steps stay dense. Prefer tolerance, which outranks it."
        )
        tolerance = (
            "The relative error that each head's attention may have; try 0.05. Within it, long calls skip tiles, and "
            "each head gets the arithmetic that it can bear. 0 is off. Exact steps stay dense."
        )
        return {
            "required": {
                "model": ("MODEL",),
                "precision": (list(PRECISIONS), {"default": "fp8", "tooltip": precision}),
                "exact_first_steps": ("INT", {**count, "tooltip": "Each sampler runs so many first steps exact."}),
                "exact_last_steps": ("INT", {**count, "tooltip": "Each sampler runs so many last steps exact."}),
                "audit": (list(_AUDITS), {"default": "off", "tooltip": audit}),
            },
            "optional": {
                "tau": ("FLOAT", {"default": 0.0, "min": 0.0, "max": 10.0, "step": 0.05, "tooltip": tau}),
                "tolerance": ("FLOAT", {"default": 0.0, "min": 0.0, "max": 0.99, "step": 0.005, "tooltip": tolerance}),
            },
        }

    def patch(
        self,
        model: Any,
        precision: str,
        exact_first_steps: int = 0,
        exact_last_steps: int = 0,
        audit: str = "off",
        tau: float = 0.0,
        tolerance: float | None = None,
    ) -> tuple[Any]:
        # ComfyUI checks a widget's value, but not one that comes from another node.
        check_one_of("precision", precision, PRECISIONS)
        check_one_of("audit", audit, _AUDITS)
        for name, count in (("exact_first_steps", exact_first_steps), ("exact_last_steps", exact_last_steps)):
            if count < 0:
                raise ValueError(f"{name} is {count}; it must be 0 or more")
        # A widget always holds a number, so 0 stands for None.
        threshold = _adaptive.check_tau(tau) or None
        if threshold is not None and threshold < 0:
            raise ValueError(f"tau is {tau}; it must be above 0, or 0 for dense attention")
        tolerance = None if tolerance is None else check_tolerance(tolerance)

        patched = model.clone()
        override.install(patched.model_options.setdefault("transformer_options", {}), precision, threshold, tolerance)
        for kind in (steps.WRAPS, prompt.WRAPS, report.WRAPS):
            patched.remove_wrappers_with_key(kind, _KEY)
        if exact_first_steps or exact_last_steps:
            wrapper = steps.keeping_exact(exact_first_steps, exact_last_steps, precision, threshold, tolerance)
            patched.add_wrapper_with_key(steps.WRAPS, _KEY, wrapper)
        if tolerance != 0:
            patched.add_wrapper_with_key(prompt.WRAPS, _KEY, prompt.noting)
        recording = report.recording(precision, tolerance, audit != "off", audit == "calls and error")
        patched.add_wrapper_with_key(report.WRAPS, _KEY, recording)
        return (patched,)


class Report:
    DESCRIPTION = "What anyattn can do on this machine, and where the last audited run's attention went."
    CATEGORY = "anyattn"
    FUNCTION = "show"
    RETURN_TYPES = ("STRING",)
    RETURN_NAMES = ("report",)
    OUTPUT_NODE = True

    command_line: report.CommandLine

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        samples = ("LATENT", {"tooltip": "Connect the last sampler, so that the report comes after it."})
        return {"required": {}, "optional": {"samples": samples}}

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> float:
        return math.nan  # Unequal to itself, so ComfyUI never shows a cached report.

    def show(self, samples: Any = None) -> dict[str, Any]:
        text = report.text(self.command_line)
        logging.info("anyattn report\n%s", text)
        return {"ui": {"text": (text,)}, "result": (text,)}
