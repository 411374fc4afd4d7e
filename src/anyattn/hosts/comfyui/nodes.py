"""The nodes. Saved workflows store their ids, and their inputs by position: add a new input last, as optional."""

from __future__ import annotations

import logging
from pathlib import Path
from typing import Any

from anyattn._spec.precisions import PRECISIONS
from anyattn._spec.settings import check_one_of, check_tolerance
from anyattn.hosts import _adaptive
from anyattn.hosts._compare.options import Option
from anyattn.hosts.comfyui import commands, comparing, everywhere, host, models, report, sampling, steps

DISPLAY_NAMES = {
    "AnyattnPatch": "anyattn",
    "AnyattnReport": "anyattn report",
    "AnyattnCompare": "anyattn compare",
    "AnyattnEverywhere": "anyattn everywhere",
    "AnyattnCommand": "anyattn command",
}

_AUDITS = ("off", "calls", "calls and error")
_PRECISION = "The coarsest arithmetic allowed. A finer one runs where it is faster, or the GPU has no other."
_TOLERANCE = (
    "The relative error that each head's attention may have; try 0.05. Within it, long calls skip tiles, and each head "
    "gets the arithmetic that it can bear. 0 is off."
)
_TOLERANCE_RANGE = {"default": 0.0, "min": 0.0, "max": 0.99, "step": 0.005}


class _AnyType(str):
    """Older releases of ComfyUI refuse a link if its two types are unequal."""

    def __ne__(self, other: object) -> bool:
        return False


_ANY = _AnyType("*")


def classes(command_line: report.CommandLine, script: Path) -> dict[str, type]:
    """Both run the commands, in this process and in another. They are passed in, as they lie in a higher layer."""
    return {
        "AnyattnPatch": Patch,
        "AnyattnReport": type("Report", (Report,), {"command_line": staticmethod(command_line)}),
        "AnyattnCompare": Compare,
        "AnyattnEverywhere": Everywhere,
        "AnyattnCommand": type("Command", (Command,), {"script": script}),
    }


class _Uncached:
    OUTPUT_NODE = True

    @classmethod
    def IS_CHANGED(cls, **inputs: Any) -> float:
        # It equals no earlier value, so ComfyUI runs the node in every prompt. It must be a new object, unlike
        # `math.nan`, since the cache's keys are tuples, which take an object to be equal to itself.
        return float("nan")


def _shown(text: str, *before: Any) -> dict[str, Any]:
    """`web/text.js` puts the text in the node. It is the last output too."""
    return {"ui": {"text": (text,)}, "result": (*before, text)}


class Patch:
    DESCRIPTION = "Runs this model's attention through anyattn, masked calls included."
    CATEGORY = "anyattn"
    FUNCTION = "patch"
    RETURN_TYPES = ("MODEL",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        count = {"default": 0, "min": 0, "max": 10000}
        audit = "Record each sampler's calls for the report node. It slows sampling a little."
        tau = (
            "Above 0, self-attention of 12,288 tokens or more skips the tiles that score low. Higher is faster and "
            "coarser; try 1.3. Exact steps stay dense. Prefer tolerance, which outranks it."
        )
        tolerance = f"{_TOLERANCE} Exact steps stay dense."
        dense = "Each sampler runs so many first steps in the precision above, with no tolerance and no tau."
        return {
            "required": {
                "model": ("MODEL",),
                "precision": (list(PRECISIONS), {"default": "fp8", "tooltip": _PRECISION}),
                "exact_first_steps": ("INT", {**count, "tooltip": "Each sampler runs so many first steps exact."}),
                "exact_last_steps": ("INT", {**count, "tooltip": "Each sampler runs so many last steps exact."}),
                "audit": (list(_AUDITS), {"default": "off", "tooltip": audit}),
            },
            "optional": {
                "tau": ("FLOAT", {"default": 0.0, "min": 0.0, "max": 10.0, "step": 0.05, "tooltip": tau}),
                "tolerance": ("FLOAT", {**_TOLERANCE_RANGE, "tooltip": tolerance}),
                "dense_first_steps": ("INT", {**count, "tooltip": dense}),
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
        dense_first_steps: int = 0,
    ) -> tuple[Any]:
        # ComfyUI checks a widget's value, but not one that comes from another node.
        check_one_of("precision", precision, PRECISIONS)
        check_one_of("audit", audit, _AUDITS)
        spared = steps.Spared(exact_first_steps, exact_last_steps, dense_first_steps)
        for name, count in spared._asdict().items():
            if count < 0:
                raise ValueError(f"{name}_steps is {count}; it must be 0 or more")
        # A widget always holds a number, so 0 stands for None.
        threshold = _adaptive.check_tau(tau) or None
        if threshold is not None and threshold < 0:
            raise ValueError(f"tau is {tau}; it must be above 0, or 0 for dense attention")
        tolerance = None if tolerance is None else check_tolerance(tolerance)

        patched = models.patched(model, precision, threshold, tolerance, spared)
        notices = [_outranking(methods)] if (methods := host.own_attention(model)) else []
        for notice in notices:
            logging.warning("anyattn: %s", notice)
        audited = (audit != "off", audit == "calls and error")
        models.watch(patched, sampling.Watching(precision, threshold, tolerance, *audited, tuple(notices)))
        return (patched,)


def _outranking(methods: list[str]) -> str:
    return (
        f"This checkpoint names an attention of its own ({', '.join(methods)}), and the anyattn node outranks it. "
        "Bypass the node to use the checkpoint's."
    )


class Report(_Uncached):
    DESCRIPTION = "Where this run's attention went, how long it took and how far it erred, and what this machine has."
    CATEGORY = "anyattn"
    FUNCTION = "show"
    RETURN_TYPES = ("STRING",)
    RETURN_NAMES = ("report",)

    command_line: report.CommandLine

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        samples = ("LATENT", {"tooltip": "Connect the last sampler, so that the report comes after it."})
        after = (_ANY, {"tooltip": "Or connect any output of the last node that the report should cover."})
        return {"required": {}, "optional": {"samples": samples, "after": after}}

    def show(self, samples: Any = None, after: Any = None) -> dict[str, Any]:
        text = report.text(self.command_line)
        logging.info("anyattn report\n%s", text)
        return _shown(text)


class Compare:
    DESCRIPTION = "Samples on torch and under each option, and gives a table of speed and error, and all the latents."
    CATEGORY = "anyattn"
    FUNCTION = "compare"
    RETURN_TYPES = ("LATENT", "STRING")
    RETURN_NAMES = ("latents", "table")
    OUTPUT_NODE = True

    # Named here, so that an input which KSampler gains cannot shift the saved values.
    _SAMPLER_INPUTS = (
        "model", "seed", "steps", "cfg", "sampler_name", "scheduler", "positive", "negative", "latent_image", "denoise",
    )  # fmt: skip

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        samplers = host.sampler().INPUT_TYPES()["required"]
        tooltip = "One on each line, such as int8, or fp8 0.05. Empty takes this GPU's precisions and two tolerances."
        return {
            "required": {name: samplers[name] for name in cls._SAMPLER_INPUTS},
            "optional": {"options": ("STRING", {"default": "", "multiline": True, "tooltip": tooltip})},
        }

    def compare(self, model: Any, options: str = "", **inputs: Any) -> dict[str, Any]:
        latent, text = comparing.compare(model, comparing.parse(options), inputs)
        logging.info("anyattn compare\n%s", text)
        return _shown(text, latent)


class Everywhere(_Uncached):
    DESCRIPTION = (
        "Runs all of torch's attention through anyattn until this run ends, in every node. It is for models that the "
        "anyattn node cannot reach."
    )
    CATEGORY = "anyattn"
    FUNCTION = "switch"
    RETURN_TYPES = (_ANY,)
    RETURN_NAMES = ("value",)

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        audit = "Record all calls for the report node. It slows them a little."
        value = "Passed on unchanged. The switch comes after the node that gives it, and before the one that takes it."
        return {
            "required": {
                "precision": (["off", *PRECISIONS], {"default": "int8", "tooltip": _PRECISION}),
                "tolerance": ("FLOAT", {**_TOLERANCE_RANGE, "tooltip": _TOLERANCE}),
                "audit": (list(_AUDITS), {"default": "off", "tooltip": audit}),
            },
            "optional": {"value": (_ANY, {"tooltip": value})},
        }

    def switch(self, precision: str, tolerance: float = 0.0, audit: str = "off", value: Any = None) -> tuple[Any]:
        check_one_of("precision", precision, ("off", *PRECISIONS))
        check_one_of("audit", audit, _AUDITS)
        tolerance = check_tolerance(tolerance)
        if precision == "off":
            everywhere.switch_off()
        else:
            everywhere.switch_on(Option(precision, tolerance), audit != "off", audit == "calls and error")
        return (value,)


class Command(_Uncached):
    DESCRIPTION = "Times anyattn against torch, checks its results, or tunes it for this GPU. It unloads all models."
    CATEGORY = "anyattn"
    FUNCTION = "run"
    RETURN_TYPES = ("STRING",)
    RETURN_NAMES = ("output",)

    script: Path

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        # There is no free text, since a workflow from elsewhere must not choose a program's arguments.
        return {"required": {"command": (list(commands.NAMES), {"tooltip": "Each may take a few minutes."})}}

    def run(self, command: str) -> dict[str, Any]:
        check_one_of("command", command, commands.NAMES)
        return _shown(commands.run(self.script, command))
