"""The samples with which torch tests its own `scaled_dot_product_attention`, with and without `patch`."""

import contextlib
import functools

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing import assert_close

import anyattn
from support import watch
from support.caller import Sweep
from support.derivatives import penalized, sdpa, tangent_of, total

pytestmark = [pytest.mark.filterwarnings("ignore:There is a performance drop"), pytest.mark.slow]


@functools.cache
def operator():
    pytest.importorskip("expecttest")
    # Importing torch's test utilities would otherwise forbid any later change of its backends' flags.
    with torch.backends.__allow_nonbracketed_mutation():
        from torch.testing._internal.common_methods_invocations import op_db
    return next(info for info in op_db if info.name == "nn.functional.scaled_dot_product_attention")


def samples(device, dtype):
    """Each as a function of the query, the key and the value, with those three and its dropout."""
    for sample in operator().sample_inputs(device, dtype):
        # They run from -9 to 9, at which a softmax is a choice of one key, and its derivatives are 0.
        tensors = [tensor / 6 for tensor in (sample.input, *sample.args)]
        yield functools.partial(sdpa, **sample.kwargs), tensors, sample.kwargs.get("dropout_p", 0)


def gradients(function, *tensors):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    return torch.autograd.grad(total(function)(*leaves), leaves)


def mapped(function, *tensors):
    return torch.vmap(function)(*(torch.stack([tensor, tensor.flip(-2)]) for tensor in tensors))


USES = {
    "output": lambda function, *tensors: function(*tensors),
    "gradients": gradients,
    "double backward": penalized,
    "forward mode": tangent_of,
    "vmap": mapped,
    "vmap of grad": lambda function, *tensors: mapped(torch.func.grad(total(function)), *tensors),
}
TOLERANCES = {torch.float64: 1e-9, torch.float32: 1e-4, torch.bfloat16: 3e-2}


def largest(result):
    return max(float(tensor.abs().max()) for tensor in (result if isinstance(result, tuple) else [result]))


@pytest.mark.parametrize("device", watch.DEVICES)
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("math_alone", [False, True], ids=["any backend", "math alone"])
@pytest.mark.parametrize("use", USES)
def test_a_sample_gives_what_it_gives_without_the_patch(device, dtype, math_alone, use):
    with Sweep() as sweep, sdpa_kernel(SDPBackend.MATH) if math_alone else contextlib.nullcontext():
        for function, tensors, dropout_p in samples(device, dtype):
            if dropout_p:
                continue
            try:
                want = USES[use](function, *tensors)
            except RuntimeError:
                continue
            with sweep.case(f"{[tuple(tensor.shape) for tensor in tensors]} {function.keywords}"), anyattn.patch():
                assert_close(USES[use](function, *tensors), want, rtol=0, atol=TOLERANCES[dtype] * largest(want))
    assert sweep.cases >= 4


@pytest.mark.parametrize("device", watch.DEVICES)
def test_a_sample_with_dropout_passes_gradcheck_under_one_seed(device):
    def passes(function, tensors):
        def seeded(*leaves):
            torch.manual_seed(1)
            return function(*leaves)

        leaves = [tensor.requires_grad_() for tensor in tensors]
        first = torch.autograd.gradcheck(seeded, leaves, fast_mode=True, check_forward_ad=True)
        return first and torch.autograd.gradgradcheck(seeded, leaves, fast_mode=True, check_fwd_over_rev=True)

    dropping = [sample[:2] for sample in samples(device, torch.float64) if sample[2]]
    with anyattn.patch():
        assert [passes(*sample) for sample in dropping] == [True] * len(dropping) != []
