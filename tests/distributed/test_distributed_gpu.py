"""Two processes that share the GPU run Ulysses and ring attention on the kernels. gloo carries their tensors."""

from dataclasses import replace

import pytest
import torch

import anyattn
from anyattn.sparse import TileGrid, video_sparse_attention
from support.processes import Processes
from support.split_problems import Problem, check_ring, check_ulysses

pytestmark = pytest.mark.gpu

# One head dim and one dtype, since each process compiles what the cache lacks.
PROBLEM = Problem(heads=6, key_heads=3, queries=701, head_dim=128, dtype=torch.bfloat16, device="cuda")


@pytest.fixture(scope="module")
def ranks():
    processes = Processes(2, seconds=45)
    yield processes
    processes.stop()


@pytest.fixture(params=["wgmma", "mma"])
def route(request):
    if request.param == "wgmma" and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return request.param


def both_methods(problem, route, precision, trains):
    anyattn.settings(route=route, strict=True)
    for is_causal, weights in ((False, (3, 2)), (True, (3, 2)), (False, (0, 1))):
        keywords = {"enable_gqa": True, "is_causal": is_causal, "precision": precision}
        # Gradients may come from atomic sums, so only the output has to repeat.
        check_ulysses(replace(problem, weights=weights), keywords, trains, same_bits=1)
        check_ring(replace(problem, weights=weights), keywords, trains)


@pytest.mark.parametrize("precision", ["exact", "fp16", "int8", "fp8"])
def test_forward(ranks, route, precision):
    problem = replace(PROBLEM, dtype=torch.float32) if precision == "fp16" else PROBLEM
    ranks.run(both_methods, problem, route, precision, False)


def test_gradients(ranks, route):
    ranks.run(both_methods, PROBLEM, route, "exact", True)


def video_sparse(problem, route):
    anyattn.settings(route=route, strict=True)
    keywords = {"attend": video_sparse_attention, "grid": TileGrid((5, 9, 13)), "sparsity": 0.6, "precision": "fp8"}
    check_ulysses(replace(problem, queries=5 * 9 * 13), keywords, trains=False)


def test_video_sparse_attention(ranks, route):
    ranks.run(video_sparse, PROBLEM, route)
