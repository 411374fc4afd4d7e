"""What each stand-in consists of. A new one is an entry here, a row of `PROJECTS` and the adapters that it names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from _anyattn_site.projects import PROJECTS, Project


class Entry(NamedTuple):
    projects: tuple[Project, ...]
    modules: Mapping[str, tuple[str, ...]]
    """The sources of each module's names. An adapter is a module of this folder: "adapter" gives all its `__all__`,
    and "adapter:name" gives one name. A module with submodules in this mapping is a package."""
    hosts: tuple[str, ...]
    """Modules that look for the package once, when they are imported."""
    programs: Mapping[str, str] = {}
    """Modules that run with `python -m`, and the adapter that each is."""
    spare_modules: Mapping[str, tuple[str, ...]] = {}
    """As `modules`, but an installed original's module comes first. These serve if it is missing or fails to import."""
    spare_names: Mapping[str, Mapping[str, str]] = {}
    """The same for single names in `modules`, each with its adapter."""
    includes: tuple[str, ...] = ()
    """Other stand-ins that this one turns on."""
    mends: Mapping[str, str] = {}
    """Modules of hosts that are wrong on a path that this stand-in opens, and the adapter whose `mend` takes each."""

    @property
    def packages(self) -> dict[str, Project]:
        return {package: project for project in self.projects for package in project.packages}


_COMFYUI = "comfy.ldm.modules.attention"
_FMHA = ("xformers_attention", "xformers_operators", "xformers_bias:AttentionBias", "xformers_bias:LowerTriangularMask")
_OPERATOR = ("xformers_operators:FwOp", "xformers_operators:BwOp")


def _block_sparse(*names: str) -> tuple[str, ...]:
    return tuple(f"fastvideo_blocks:{name}" for name in names)


_TILES_OF_64 = _block_sparse("block_sparse_attn", "block_sparse_attn_from_indices")
_VSA_UTILS = ("fastvideo_layout:build_vsa_metadata", "fastvideo_layout:VSA_TILE_SIZE")

CATALOGUE = {
    "sageattention": Entry(
        PROJECTS["sageattention"],
        {"sageattention": ("sage",), "sageattention.core": ("sage",)},
        hosts=("diffusers", _COMFYUI),
    ),
    "sageattn3": Entry(
        PROJECTS["sageattn3"],
        {"sageattn3": ("sage:sageattn3_blackwell",), "sageattn3.api": ("sage:sageattn3_blackwell",)},
        hosts=(_COMFYUI,),
    ),
    "xformers": Entry(
        PROJECTS["xformers"],
        {
            "xformers": ("xformers_operators:_has_cpp_library",),
            "xformers.version": (),
            "xformers.ops": (*_FMHA, "xformers_layers"),
            "xformers.ops.fmha": (*_FMHA, "xformers_bias:BlockDiagonalMask"),
            "xformers.ops.fmha.attn_bias": ("xformers_bias", "xformers_paged"),
            "xformers.ops.fmha.cutlass": _OPERATOR,
            "xformers.ops.fmha.flash": _OPERATOR,
            # Listed so that it is imported early. A later import would replace the function `ops.unbind` by the module.
            "xformers.ops.unbind": ("xformers_layers:unbind",),
        },
        hosts=("diffusers", _COMFYUI),
        programs={"xformers.info": "xformers_info"},
        spare_modules={"xformers._cpp_lib": ("xformers_extension",)},
        spare_names={"xformers.ops.fmha": {"Inputs": "xformers_operators"}},
    ),
    "flash_attn_2": Entry(
        PROJECTS["flash_attn_2"],
        {
            "flash_attn": ("flash2",),
            "flash_attn.bert_padding": ("flash_padding",),
            "flash_attn.flash_attn_interface": ("flash2", "flash2_passes"),
        },
        hosts=("diffusers", "transformers", _COMFYUI),
        spare_modules={
            "flash_attn.layers": (),
            "flash_attn.layers.rotary": ("flash_rotary_layers",),
            "flash_attn.ops": (),
            "flash_attn.ops.triton": (),
            "flash_attn.ops.triton.rotary": ("flash_rotary",),
            "flash_attn_2_cuda": ("flash_extension",),
        },
        spare_names={
            "flash_attn.bert_padding": {"rearrange": "rearranging"},
            "flash_attn.flash_attn_interface": {"flash_attn_gpu": "flash_extension"},
        },
        mends={"transformers.generation.continuous_batching.input_outputs": "transformers_streams"},
    ),
    "flash_attn": Entry(
        PROJECTS["flash_attn"][1:],
        {
            "flash_attn_3": (),
            "flash_attn_3.flash_attn_interface": ("flash3",),
            "flash_attn_interface": ("flash3",),
        },
        hosts=("diffusers", "transformers", _COMFYUI),
        includes=("flash_attn_2",),
    ),
    "fastvideo_kernel": Entry(
        PROJECTS["fastvideo_kernel"],
        {
            "fastvideo_kernel": ("fastvideo_ops", *_TILES_OF_64, *_VSA_UTILS),
            "fastvideo_kernel.ops": ("fastvideo_ops",),
            "fastvideo_kernel.vsa_utils": _VSA_UTILS,
            "fastvideo_kernel.block_sparse_attn": (
                *_TILES_OF_64,
                *_block_sparse("block_sparse_attn_ptx_blackwell_op", "_ptx_blackwell_backward_is_supported"),
            ),
            "fastvideo_kernel.block_sparse_attn_256": _block_sparse(
                "block_sparse_attn_128",
                "block_sparse_attn_128_bshd",
                "block_sparse_attn_256",
                "block_sparse_attn_256_bshd",
            ),
            "fastvideo_kernel.block_sparse_attn_sm100a": _block_sparse("block_sparse_attn_sm100a", "is_supported"),
            "fastvideo_kernel.block_sparse_attn_ptx_blackwell": _block_sparse(
                "block_sparse_attn_ptx_blackwell", "block_sparse_attn_ptx_blackwell_from_mask", "is_supported"
            ),
            "fastvideo_kernel.block_sparse_attn_sm121": _block_sparse(
                "block_sparse_attn_sm121", "is_supported", "within_launch_limits"
            ),
            "fastvideo_kernel.triton_kernels": (),
            "fastvideo_kernel.triton_kernels.attn_qat_train": ("fastvideo_qat:attention",),
            "fastvideo_kernel.triton_kernels.index": _block_sparse("map_to_index"),
            "fastvideo_kernel.triton_kernels.vsa_tile_layout": ("fastvideo_layout:tile_to_bhsd",),
            "attn_qat_infer": ("fastvideo_qat:sageattn_blackwell",),
            "attn_qat_infer.api": ("fastvideo_qat:sageattn_blackwell",),
        },
        hosts=("fastvideo",),
    ),
    "spas_sage_attn": Entry(
        PROJECTS["spas_sage_attn"], {"spas_sage_attn": ("sparge",), "spas_sage_attn.core": ("sparge",)}, hosts=()
    ),
    "block_sparse_attn": Entry(
        PROJECTS["block_sparse_attn"],
        {"block_sparse_attn": ("block_sparse",), "block_sparse_attn.block_sparse_attn_interface": ("block_sparse",)},
        hosts=(),
    ),
}
