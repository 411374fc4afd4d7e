"""Any release of torch may drop a private name. Without any one of them, every kind of call still gives its result."""

import re
import sys
from pathlib import Path

import pytest

import anyattn
from support import watch

PACKAGE = Path(anyattn.__file__).parent
OF_THE_AUDIT = ("_C._dispatch_keyset_full_after", "_C._dynamo.eval_frame")
NAMES = sorted(
    {
        *re.findall(r'find\(\s*"([\w.]+)"', (PACKAGE / "_compat.py").read_text(encoding="utf-8")),
        *("autograd.forward_ad._current_level", "jit._builtins", "jit.script"),
        *OF_THE_AUDIT,
    }
)

# torch uses many of these itself, so each is hidden only while anyattn looks for it.
PROGRAM = """
import functools, warnings
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

*path, name = NAME.split(".")
owner = functools.reduce(getattr, path, torch)
hidden = vars(owner).get(name)
if path[:1] == ["ops"]:
    real = type(owner).__getattr__
    vars(owner).pop(name, None)
    type(owner).__getattr__ = lambda self, wanted: real(self, "absent" if wanted == name else wanted)
elif hidden is not None:
    delattr(owner, name)
import anyattn._compat
if "jit._builtins" in NAME:
    setattr(owner, name, hidden)  # Without it torch cannot find any operator.
from anyattn import attention, audit, distributed, patch, qat_attention, sparse
with warnings.catch_warnings(record=True) as caught, audit() as seen:
    warnings.simplefilter("always")
    with audit():
        pass
if hidden is not None:
    setattr(owner, name, hidden)

x = torch.randn(1, 2, 64, 32, requires_grad=True)
want = (x @ x.mT / 32**0.5).softmax(-1) @ x
close = functools.partial(torch.testing.assert_close, rtol=1e-3, atol=1e-3)
calls = functools.partial(attention, softcap=1e4), sparse.adaptive_attention
op = torch.ops.anyattn.attention_v1
op_options = *[None] * 14, False, 0.0, None, None, None, "exact", False, None, False, False
for route in ("torch", "auto"):
    with anyattn.settings(route=route), patch(), seen:
        for call in (F.scaled_dot_product_attention, *calls, lambda *x: op(*x, *op_options)[0]):
            for _ in range(2):
                got = call(x, x + 0, x + 0)
                close(got, want)
            close(*(torch.autograd.grad(y.sum(), x, retain_graph=True) for y in (got, want)))
        qat_attention(x, x, x).sum().backward()
        with forward_ad.dual_level():
            close(forward_ad.unpack_dual(attention(x, x, forward_ad.make_dual(x, x))).tangent, want)
assert seen.calls
print(NAME, len({str(warning.message) for warning in caught}))
"""


# A fork for each name, since importing torch and its compiler would be most of the time.
FORKS = """
import multiprocessing, torch, torch._dynamo
for name in NAMES:
    child = multiprocessing.get_context("fork").Process(target=exec, args=(PROGRAM, {"NAME": name}))
    child.start()
    child.join()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_without_each_private_name():
    process = watch.fresh_python(f"NAMES, PROGRAM = {NAMES!r}, {PROGRAM!r}\n{FORKS}", CUDA_VISIBLE_DEVICES="")
    warnings = dict(line.split() for line in process.stdout.splitlines())
    assert list(warnings) == NAMES, process.stderr
    assert {name for name, count in warnings.items() if count != "0"} == set(OF_THE_AUDIT)
    assert set(warnings.values()) == {"0", "1"}


def test_no_other_file_needs_a_private_name():
    private = re.compile(r"\btorch(?:\.\w+)*\._(?!_)\w+")
    users = {
        path.name for path in PACKAGE.rglob("*.py") if private.search(re.sub(r'".*"', "", path.read_text("utf-8")))
    }
    assert users == {"_compat.py"}
