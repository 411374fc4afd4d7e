"""Second and forward-mode derivatives of an attention function."""

import torch
import torch.nn.functional as F


def penalized(function, *tensors):
    """The gradients of a loss that is linear in the output, plus the square of its gradients."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    output = function(*leaves)
    loss = (output * torch.arange(output.numel(), device=output.device).view(output.shape).remainder(5).sub(2)).sum()
    first = torch.autograd.grad(loss, leaves, create_graph=True)
    return torch.autograd.grad(loss + sum(gradient.square().sum() for gradient in first), leaves)


def tangent_of(function, *tensors):
    return torch.func.jvp(function, tensors, tuple(tensor.flip(-2) for tensor in tensors))[1]


def sdpa(*tensors, **keywords):
    """Looked up at each call, as in a model."""
    return F.scaled_dot_product_attention(*tensors, **keywords)


def total(function):
    return lambda *tensors: function(*tensors).square().sum()
