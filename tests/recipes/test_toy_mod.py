"""The recipe for a score function in `docs/architecture.md`: one `Mod`, and nothing else."""

from dataclasses import dataclass

import pytest
import torch

from anyattn._core import fast_path
from anyattn._core.args.scalars import Keywords
from anyattn._jit import compiler, nvrtc
from anyattn._mods import Mod
from anyattn._spec.call import Tensors
from emulator import emulate
from support import limits, targets
from support.targets import on

CUDA = """
struct Softsign {
  static constexpr bool IS_BIAS = false;
  ScoreRow row;
  int diagonal;

  INLINE Softsign(const FwdParams&, const WorkTile& work, ScoreRow row)
      : row(row), diagonal(row.transposed ? -work.seq.diagonal : work.seq.diagonal) {}

  static INLINE float shrink(float s) { return ptx::reciprocal(1.f + ptx::abs(LN_2 * s) / 2); }

  INLINE float score(const FwdParams&, float s, int col) const {
    return s * shrink(s) + LOG2_E / 64 * float(row.key(col) - row.query(col) - diagonal);
  }
  INLINE float dscore(const FwdParams&, float ds, float s, float, int) const { return ds * shrink(s) * shrink(s); }
};
"""


@dataclass(frozen=True)
class Softsign(Mod):
    """s / (1 + |s| / 2), plus a ramp along the keys. Swapping queries and keys would turn the ramp round."""

    name = "softsign"
    cuda = CUDA

    def torch_score(self, s, coords):
        return s / (1 + s.abs() / 2) + coords.key_offset() / 64

    def torch_dscore(self, ds, s, coords):
        return ds / (1 + s.abs() / 2).square()


def attend(query, key, value, precision="exact", softcap=None):
    keywords = Keywords(precision=precision, align="bottom_right", softcap=softcap, return_lse=True, mods=(Softsign(),))
    return fast_path.run(Tensors(query, key, value), keywords)


def defined(query, key, value, softcap=None):
    queries, keys = query.shape[2], key.shape[2]
    s = query @ key.mT / query.shape[3] ** 0.5
    s = s if softcap is None else softcap * torch.tanh(s / softcap)
    offsets = torch.arange(keys, device=s.device) - torch.arange(keys - queries, keys, device=s.device)[:, None]
    s = s / (1 + s.abs() / 2) + offsets / 64
    return s.softmax(-1) @ value, s.logsumexp(-1)


def passes(function, inputs, upstream, **keywords):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    output, _ = function(*leaves, **keywords)
    return output.detach(), *torch.autograd.grad(output, leaves, upstream.to(output.dtype))


PLACES = (targets.CPU_TORCH, targets.EMULATED_86, targets.EMULATED_90, targets.GPU_MMA, targets.GPU_WGMMA)
EXACT = [target for place in PLACES for target in place.targets("exact-bf16")]


@pytest.mark.quick
@on(EXACT)
@pytest.mark.parametrize("softcap", [None, 2.0], ids=["alone", "after softcap"])
def test_output_and_gradients(target, softcap):
    inputs, upstream = target.inputs(), target.randn(2, 3, 150, 64)
    found = passes(attend, inputs, upstream, softcap=softcap)
    wanted = passes(defined, [tensor.double() for tensor in inputs], upstream, softcap=softcap)
    for got, want in zip(found, wanted, strict=True):
        assert limits.relative_error(got, want) < target.limit
    loops = {f"{direction}_{target.place.route}" for direction in ("forward", "backward")}
    assert (loops <= {program.name for program in target.programs}) == target.place.runs_kernels


@on([target for place in PLACES[1:] for target in place.targets("int8-bf16")])
def test_it_sees_the_true_score_where_the_mean_of_k_was_subtracted(target):
    query, key, value = target.inputs()
    key = key + 2
    output, lse = attend(query, key, value, target.precision)
    want, want_lse = defined(query.double(), key.double(), value.double())
    limits.assert_output_within(output, want, target.limit)
    limits.assert_lse_within(lse, want_lse, target.limit)


@pytest.mark.skipif(not nvrtc.find(), reason="needs NVRTC")
def test_the_self_check_covers_it_and_nvrtc_compiles_it(monkeypatch, tmp_path):
    monkeypatch.setenv("ANYATTN_CACHE_DIR", str(tmp_path))
    with emulate("8.6") as device:
        attend(*torch.randn(3, 1, 2, 150, 64).bfloat16())
    probe, real = device.launched
    assert probe == real
    assert compiler.compile_program(real, device.card.target).spill_bytes == 0


def test_a_traced_call_refuses_it_until_an_op_schema_has_it():
    with pytest.raises(NotImplementedError, match="cannot take mods"):
        attend(*torch.empty(3, 1, 2, 150, 64, device="meta"))
