"""Stand-ins for the length of a test, and inputs in their packages' layouts."""

import contextlib
import sys
import warnings

import torch

from anyattn.hosts.stand_ins import NAMES, stand_in
from support import limits, reference

PACKAGES = (
    "sageattention",
    "sageattn3",
    "xformers",
    "flash_attn",
    "flash_attn_3",
    "flash_attn_interface",
    "fastvideo_kernel",
    "attn_qat_infer",
    "flash_attn_2_cuda",
    "spas_sage_attn",
    "block_sparse_attn",
)


def _loaded():
    return {name: module for name, module in sys.modules.items() if name.partition(".")[0] in PACKAGES}


@contextlib.contextmanager
def undone():
    """Removes the stand-ins that the block enables. anyattn has no call for that, and other tests must not see them."""
    finders, modules = list(sys.meta_path), _loaded()
    for name in modules:
        del sys.modules[name]
    try:
        with warnings.catch_warnings():
            # Other tests import the hosts.
            warnings.filterwarnings("ignore", "anyattn: the stand-in for .* comes after")
            yield
    finally:
        sys.meta_path[:] = finders
        for name in _loaded():
            del sys.modules[name]
        sys.modules.update(modules)


@contextlib.contextmanager
def all_of_them():
    with undone():
        stand_in(*NAMES)
        torch.manual_seed(0)
        yield


def inputs(queries=9, keys=13, *, batch=2, heads=4, key_heads=None, head_dim=16, **options):
    """(batch, tokens, heads, head dim)."""
    shapes = [(queries, heads), (keys, key_heads or heads), (keys, key_heads or heads)]
    return [torch.randn(batch, *shape, head_dim, **options) for shape in shapes]


def offsets(*values):
    return torch.tensor(values, dtype=torch.int32)


def expected(query, key, value, *arguments, **keywords):
    """The reference's output and LSE for (batch, tokens, heads, head dim)."""
    swapped = (tensor.transpose(1, 2) for tensor in (query, key, value))
    output, lse = reference.attention(*swapped, *arguments, enable_gqa=True, **keywords)
    return output.transpose(1, 2), lse


def assert_close(got, want, limit=1e-5):
    assert got.shape == want.shape
    error = limits.relative_error(got.detach(), want.detach())
    assert error <= limit, f"relative error {error:.3g}, limit {limit:.3g}, shape {tuple(got.shape)}"


def assert_same_gradients(got, want, leaves):
    upstream = torch.randn_like(got)
    ours, theirs = (torch.autograd.grad(output, leaves, upstream.to(output.dtype)) for output in (got, want))
    for pair in zip(ours, theirs, strict=True):
        assert_close(*pair)
