"""`patch`: torch's own attention, served by anyattn."""

from __future__ import annotations

from contextlib import ExitStack

import torch

from anyattn._spec import settings
from anyattn.hosts import _adaptive, _multihead, _sdpa

_patches: list[Patch] = []
_installed = ExitStack()


class Patch:
    """A patch that is in force until `undo` or the end of a `with` block."""

    def __init__(self, change: settings.SettingsChange, tau: float | None) -> None:
        self._change = change
        self._tau = tau

    def undo(self) -> None:
        """Patches may be undone in any order, and more than once. The last one restores torch."""
        with _sdpa.lock:
            if self not in _patches:
                return
            self._change.undo()
            _patches.remove(self)
            _use_latest_tau()
            if not _patches:
                _installed.close()

    def __enter__(self) -> Patch:
        if self not in _patches:
            raise RuntimeError("this patch has been undone; call anyattn.patch() again")
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch(*, precision: str | None = None, tau: float | None = None, tolerance: float | None = None) -> Patch:
    """Send `scaled_dot_product_attention`, `nn.MultiheadAttention` and the Transformer layers through anyattn.

    It applies at once, to the whole process, until `.undo()` or the end of a `with` block. Patches nest.

    Args:
        precision: The setting of that name for as long as the patch lasts. None leaves it as it is.
        tau: Approximate unmasked self-attention of 12,288 tokens or more by `sparse.adaptive_attention`, with this
            threshold. None leaves an earlier patch's in force, and -inf is dense. A tolerance outranks it.
        tolerance: The setting of that name for as long as the patch lasts: the relative error that each head may have,
            or 0 for off. None leaves it as it is, unless `precision` is "exact", which turns it off.

    Raises:
        ValueError: `precision` is not a precision's name, `tau` is NaN, or `tolerance` is not from 0 to below 1.
        TypeError: `precision` is not a string, or `tau` or `tolerance` is not a number.

    Example:
        >>> import torch, anyattn
        >>> layer, x = torch.nn.TransformerEncoderLayer(128, 2, dropout=0.0), torch.randn(32, 1, 128)
        >>> with torch.no_grad(), anyattn.patch(precision="fp8"), anyattn.audit() as audit:
        ...     output = layer(x)
        >>> len(audit.calls)
        1
    """
    tau = _adaptive.check_tau(tau)
    given = {"precision": precision, "tolerance": tolerance}
    change = settings.SettingsChange({name: value for name, value in given.items() if value is not None})
    with _sdpa.lock:
        handle = Patch(change, tau)
        change.apply(outlasts_blocks=True)
        if not _patches:
            _install()
        _patches.append(handle)
        _use_latest_tau()
    return handle


def _use_latest_tau() -> None:
    _sdpa.state.tau = next((each._tau for each in reversed(_patches) if each._tau is not None), None)


def _install() -> None:
    _sdpa.hold(_installed)
    _installed.callback(_sdpa.release, _installed)
    _sdpa.replace(_installed, torch.nn.MultiheadAttention, "forward", _multihead.forward)
    # The fast path of the Transformer layers never calls their attention module.
    _installed.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
    _multihead.switch_fast_path_off()
    _installed.callback(setattr, _sdpa.state, "patched", False)
    _sdpa.state.patched = True
