"""The distributions that each stand-in answers for. Its modules are in `anyattn.hosts.stand_ins.catalogue`."""

from __future__ import annotations


class Project:
    """A distribution, as `importlib.metadata` reports it."""

    def __init__(self, name: str, release: str, packages: tuple[str, ...], extensions: tuple[str, ...] = ()) -> None:
        """`release` is the original's whose interface is followed. Hosts compare it with their minimum."""
        self.name = name
        self.version = f"{release}+anyattn"
        self.packages = packages
        self.extensions = extensions


_FLASH_2 = Project("flash-attn", "2.8.4", ("flash_attn",), extensions=("flash_attn_2_cuda",))

PROJECTS: dict[str, tuple[Project, ...]] = {
    "sageattention": (Project("sageattention", "2.2.0", ("sageattention",)),),
    "sageattn3": (Project("sageattn3", "1.0.0", ("sageattn3",)),),
    # unsloth refuses releases before 0.0.33 on Blackwell.
    "xformers": (Project("xformers", "0.0.33.post2", ("xformers",)),),
    "flash_attn_2": (_FLASH_2,),
    "flash_attn": (_FLASH_2, Project("flash-attn-3", "3.0.0", ("flash_attn_3", "flash_attn_interface"))),
    "fastvideo_kernel": (Project("fastvideo-kernel", "0.3.2", ("fastvideo_kernel", "attn_qat_infer")),),
    "spas_sage_attn": (Project("spas-sage-attn", "0.1.0", ("spas_sage_attn",)),),
    "block_sparse_attn": (Project("block-sparse-attn", "0.0.2", ("block_sparse_attn",)),),
}
