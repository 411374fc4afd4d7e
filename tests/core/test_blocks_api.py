"""`Blocks` on its way to the routes: refusals, the forms that it may take, plans, tracing and audits."""

import pytest
import torch
from torch.testing import assert_close

import anyattn
from anyattn import Blocks, attention
from anyattn._spec.call import BlockShape
from support import reference, watch

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:torch", "ignore:The PyTorch API of nested tensors")
on_each_device = pytest.mark.parametrize("device", watch.DEVICES)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def operands(*leading, queries=100, keys=150, **options):
    return [torch.randn(*leading, tokens, 8, **options) for tokens in (queries, keys, keys)]


def lists(*leading, **keywords):
    return Blocks(zeros(*leading, 2, 1), zeros(*leading, 2), **keywords)


def by_token(mask, queries=100, keys=150):
    return mask.repeat_interleave(64, -2).repeat_interleave(64, -1)[..., :queries, :keys]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Blocks([[0]], zeros(1)), TypeError, "blocks.indices is a list; it must be a torch.Tensor"),
        (lambda: Blocks(zeros(2, 1), None), TypeError, "blocks.counts is a NoneType"),
        (lambda: Blocks(zeros(2, 1).bool(), zeros(2)), TypeError, "indices has dtype torch.bool.*from_mask"),
        (lambda: Blocks(zeros(2, 1), zeros(2).float()), TypeError, "counts has dtype torch.float32.*int32"),
        (lambda: Blocks(zeros(2), zeros()), ValueError, r"indices has shape \(2,\).*width"),
        (lambda: Blocks(zeros(4, 2, 1), zeros(2)), ValueError, r"counts has shape \(2,\); it must be \(4, 2\)"),
        (lambda: lists(size=32), ValueError, "size is 32; it must be 64, 128 or 256"),
        (lambda: lists(size=64.0), TypeError, "size is 64.0; it must be the integer"),
        (lambda: lists(key_sizes=zeros(1, 3)), ValueError, r"key_sizes has shape \(1, 3\)"),
        (lambda: lists(query_sizes=[64, 64]), TypeError, "query_sizes is a list"),
        (lambda: Blocks.from_mask([[True]]), TypeError, "mask is a list"),
        (lambda: Blocks.from_mask(zeros(2, 3)), TypeError, "mask has dtype torch.int32; it must be bool"),
        (lambda: Blocks.from_mask(zeros(3).bool()), ValueError, r"mask has shape \(3,\)"),
    ],
)
def test_refusals_when_it_is_made(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        (lists(size=128), "blocks has 2 query tiles; 100 queries in tiles of 128 need 1"),
        (lists(3), r"leading dimensions \(3,\); they must broadcast to \(2, 4\)"),
        (lists(2), r"leading dimensions \(2,\)"),
        (lists(1, 2, 4), r"leading dimensions \(1, 2, 4\)"),
        (lists(key_sizes=zeros(2)), r"key_sizes has shape \(2,\); it must be \(3,\)"),
        (lists(query_sizes=zeros(3)), r"query_sizes has shape \(3,\); it must be \(2,\)"),
        (lists(key_sizes=zeros(3).to("meta")), "blocks.key_sizes is on meta; .* cpu"),
        (Blocks.from_mask(zeros(2, 1).bool()), "a mask of 1 key tiles; 150 keys in tiles of 64 need 3"),
    ],
)
def test_refusals_in_a_call(blocks, message):
    inputs = operands(2, 4)
    attention(*inputs, blocks=lists())  # Its plan must not let the wrong call through.
    for function in (attention, anyattn.explain):
        with pytest.raises(ValueError, match=message):
            function(*inputs, blocks=blocks)


def test_nested_tensors_refuse_blocks():
    nested = torch.nested.nested_tensor([torch.randn(100, 2, 8)] * 2, layout=torch.jagged).transpose(1, 2)
    with pytest.raises(ValueError, match="blocks is a Blocks, which nested tensors do not take"):
        attention(nested, nested, nested, blocks=lists())


@pytest.mark.parametrize(
    ("leading", "pattern", "masked"),
    [
        ((), (), None),
        ((3,), (3,), None),
        ((2, 3), (2, 1), None),
        ((2, 4, 3), (3,), None),
        ((2, 4, 3), (4, 1), None),
        ((2, 4, 3), (2, 1, 3), (4, 1)),
    ],
    ids=str,
)
def test_a_mask_of_tiles_means_that_mask_of_tokens(leading, pattern, masked):
    inputs = operands(*leading)
    mask = None if masked is None else torch.rand(*masked, 100, 150) < 0.5
    for _ in ("a new plan", "the same plan"):
        tiles = (torch.rand(*pattern, 3, 2) < 0.6).mT
        want = attention(*inputs, by_token(tiles) if mask is None else by_token(tiles) & mask)
        assert_close(attention(*inputs, mask, blocks=Blocks.from_mask(tiles)), want)


def test_routes_get_contiguous_int32_and_each_call_reads_the_lists_anew():
    inputs = operands(2, 4)
    indices, counts = torch.zeros(4, 2, 6, dtype=torch.int64)[..., ::2], torch.ones(1, 1, dtype=torch.uint8)
    blocks = Blocks(indices, counts.expand(4, 2), key_sizes=torch.full((6,), 50, dtype=torch.int16)[::2])
    with watch.routes() as seen:
        for tile in (0, 1):
            indices.fill_(tile)
            want = attention(inputs[0], *(x[:, :, 64 * tile :][:, :, :50] for x in inputs[1:]))
            assert_close(attention(*inputs, blocks=blocks), want)
    (planned,) = [request for request in seen.planned if request.call.blocks]
    assert planned.call.blocks == BlockShape(64, 1, 4, 3, has_key_sizes=True, has_query_sizes=False)
    tables = seen.ran[-1].tensors[9:12]
    assert [(x.shape, x.dtype, x.is_contiguous()) for x in tables] == [
        (shape, torch.int32, True) for shape in ((1, 4, 2, 3), (1, 4, 2), (3,))
    ]


def test_a_plan_is_for_one_tile_size():
    inputs = operands(1, 2, queries=50)
    for size in (64, 128):
        got = attention(*inputs, blocks=Blocks(zeros(1, 1), zeros(1) + 1, size=size))
        assert_close(got, attention(inputs[0], *(x[:, :, :size] for x in inputs[1:])))


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 100, 150), (2, 0, 150), (2, 100, 0)])
def test_empty_calls(batch, queries, keys):
    inputs = operands(batch, 2, queries=queries, keys=keys, requires_grad=True)
    blocks = Blocks.from_mask(torch.ones(-(-queries // 64), -(-keys // 64), dtype=torch.bool))
    output = attention(*inputs, blocks=blocks)
    assert_close(output, torch.zeros(batch, 2, queries, 8))
    assert not any(gradient.any() for gradient in torch.autograd.grad(output.sum(), inputs))


@pytest.mark.slow
@on_each_device
def test_one_graph_serves_each_length_with_gradients(device):
    def attend(query, key, value, blocks):
        return attention(query, key, value, is_causal=True, blocks=blocks)

    def with_gradients(function, inputs, blocks):
        output = function(*inputs, blocks)
        return output, torch.autograd.grad(output.square().sum(), inputs)

    torch.compiler.reset()
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    for stance, queries, keys in [("default", 250, 300), ("fail_on_recompile", 333, 400)]:
        inputs = operands(2, 3, queries=queries, keys=keys, device=device, requires_grad=True)
        mask = torch.rand(-(-queries // 64), -(-keys // 64), device=device) < 0.6
        blocks = Blocks.from_mask(mask, key_sizes=torch.randint(65, mask.shape[1:], device=device))
        with torch.compiler.set_stance(stance):
            got = with_gradients(compiled, inputs, blocks)
        assert_close(got, with_gradients(attend, inputs, blocks))


@pytest.mark.gpu
def test_inductor_compiles_from_mask():
    def attend(query, key, value, scores):
        return attention(query, key, value, blocks=Blocks.from_mask(scores > 0))

    torch.compiler.reset()
    inputs = [torch.randn(2, 3, 300, 64, device="cuda", dtype=torch.bfloat16) for _ in range(3)]
    scores = torch.randn(3, 5, 5, device="cuda")
    assert torch.equal(torch.compile(attend, fullgraph=True)(*inputs, scores), attend(*inputs, scores))


def test_an_audit_names_blocks_and_measures_under_them():
    inputs = operands(2, 4, dtype=torch.bfloat16)
    blocks = Blocks.from_mask(torch.rand(4, 2, 3) < 0.6, key_sizes=torch.tensor([30, 64, 5]))
    with anyattn.audit(measure_error=True) as audit:
        output = attention(*inputs, blocks=blocks)
    want = reference.attention(*inputs, blocks=blocks)[0]
    (calls,) = audit.calls
    assert calls.features == ("blocks",)
    assert calls.error == pytest.approx(float((output - want).norm() / want.norm()), rel=0.3)
