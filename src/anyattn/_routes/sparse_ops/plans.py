"""The launch that does what each function of `torch_forms` does, for tensors of given layouts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from anyattn._jit.launch import Address, Device, Launch
from anyattn._jit.program import Program
from anyattn._jit.structs import make_launch, structures
from anyattn._routes.cuda.arrays import is_16b_aligned
from anyattn._routes.cuda.formats import ceil_div
from anyattn._routes.sparse_ops import programs
from anyattn._routes.sparse_ops.programs import THREADS, Pieces
from anyattn._spec.call import Layout

Runner = Callable[[Sequence["torch.Tensor | None"]], list[torch.Tensor]]

_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_OPERANDS = ("first", "second", "third", "fourth")
_MOST_COLUMN_BITS = 4  # so that a thread for each channel can finish the means
_SCORES = Pieces(torch.float32, wide=False)


@dataclass(frozen=True)
class Plan:
    launch: Launch
    """It is given the step's tensors, and then its outputs."""
    outputs: Sequence[Layout]
    pieces: Pieces

    def runner(self, device: Device, where: torch.device) -> Runner:
        """Compiles what is new, or raises `KernelError`."""
        launch, layouts = device.prepare([self.launch]), self.outputs

        def run(tensors: Sequence[torch.Tensor | None]) -> list[torch.Tensor]:
            outputs = [torch.empty_strided(x.shape, x.strides, dtype=x.dtype, device=where) for x in layouts]
            launch((*tensors, *outputs))
            return outputs

        return run


def refusal(leading: torch.Tensor) -> str | None:
    """Why the kernels cannot take a step, from its first operand."""
    if leading.dtype not in _FLOATS:
        return f"the kernels take float16, bfloat16 and float32, not {leading.dtype}"
    return "the kernels take fewer than 2^29 tokens" if leading.shape[2] >= 2**29 else None


def tile(sources: Layout | None, *operands: Layout, size: int, copied: int, pooled: int) -> Plan:
    tiles = [ceil_div(x.shape[2] if sources is None else sources.shape[0], size) for x in operands]
    outputs = [_with_tokens(x, count * size) for x, count in zip(operands[:copied], tiles, strict=False)]
    outputs += [_with_tokens(x, count) for x, count in zip(operands[:pooled], tiles, strict=False)]
    pieces, slots = _pieces(*operands), _strided(sources, *operands, *outputs)
    copies, means = slots[1 + len(operands) :], slots[1 + len(operands) + copied :]
    fields, blocks = {}, 0
    for index, operand in enumerate(operands[: max(copied, pooled)]):
        first_block, blocks = blocks, blocks + math.prod(operand.shape[:2]) * tiles[index]
        fields[_OPERANDS[index]] = {
            "from": slots[1 + index],
            "to": copies[index] if index < copied else None,
            "means": means[index] if index < pooled else None,
            "chunks": _bands(operand, pieces) | {"count": tiles[index]},
            "tokens": operand.shape[2],
            "first_cta": first_block,
            "end_cta": blocks,
        }
    program, table = programs.mover("tile_tokens", pieces), sources and Address(0)
    return Plan(_launch(program, blocks, "TileTokensParams", **fields, sources=table, tile_slots=size), outputs, pieces)


def untile(
    tiled: Layout, slots: Layout, gate: Layout | None, coarse: Layout | None, *, size: int, order: tuple[int, ...]
) -> Plan:
    output = _with_tokens(tiled, slots.shape[0], order)
    fields = dict(
        zip(("from", "slots", "gate", "coarse", "to"), _strided(tiled, None, gate, coarse, output), strict=True)
    )
    fields |= {"slots": Address(1), "slot_count": tiled.shape[2], "tile_slots": size}
    return _by_bands("untile_tokens", "UntileTokensParams", output, _pieces(tiled, gate, coarse, output), fields)


def join(first: Layout, first_lse: Layout, second: Layout, second_lse: Layout, *, order: tuple[int, ...]) -> Plan:
    output = _with_tokens(first, first.shape[2], order)
    names = ("first", "first_lse", "second", "second_lse", "to")
    fields = dict(zip(names, _strided(first, first_lse, second, second_lse, output), strict=True))
    return _by_bands("join_results", "JoinResultsParams", output, _pieces(first, second, output), fields)


def select_top(scores: Layout, *, kept: int) -> Plan:
    outputs = [_dense((*scores.shape[:3], kept), torch.int32), _dense(scores.shape[:3], torch.int32)]
    return Plan(_by_rows(programs.SELECT_TOP, "SelectTopParams", scores, 1, kept=kept), outputs, _SCORES)


def select_above(
    scores: Layout,
    thresholds: Layout,
    *,
    size: int,
    last_size: int,
    dense_keys: tuple[int, int],
    dense_queries: tuple[int, int],
) -> Plan:
    launch = _by_rows(
        programs.SELECT_ABOVE,
        "SelectAboveParams",
        scores,
        2,
        thresholds=Address(1),
        biases=Address(4),
        bias=math.log(size),
        last_bias=math.log(last_size),
        query_tiles=scores.shape[2],
        dense_keys_start=dense_keys[0],
        dense_keys_stop=dense_keys[1],
        dense_queries_start=dense_queries[0],
        dense_queries_stop=dense_queries[1],
    )
    lists = [_dense(scores.shape, torch.int32), _dense(scores.shape[:3], torch.int32)]
    return Plan(launch, [*lists, _dense(scores.shape, torch.float32)], _SCORES)


def _launch(program: Program, blocks: int, structure: str, /, **fields: object) -> Launch:
    return make_launch(program, blocks, structures(program.root / "params.cuh")[structure], **fields)


def _by_bands(name: str, structure: str, output: Layout, pieces: Pieces, fields: dict[str, Any]) -> Plan:
    batch, heads, tokens, _ = output.shape
    bands = _bands(output, pieces)
    bands["count"] = ceil_div(tokens, programs.IN_FLIGHT[name] * THREADS >> bands["column_bits"])
    blocks = batch * heads * bands["count"]
    return Plan(
        _launch(programs.mover(name, pieces), blocks, structure, **fields, chunks=bands, tokens=tokens),
        [output],
        pieces,
    )


def _by_rows(program: Program, structure: str, scores: Layout, indices_slot: int, /, **fields: object) -> Launch:
    """The scores, and any thresholds, are contiguous."""
    rows = math.prod(scores.shape[:3])
    lists = {"scores": Address(0), "indices": Address(indices_slot), "counts": Address(indices_slot + 1)}
    extent = {"rows": rows, "key_tiles": scores.shape[3]}
    return _launch(program, ceil_div(rows, THREADS // 32), structure, lists=lists | extent, **fields)


def _bands(layout: Layout, pieces: Pieces) -> dict[str, int]:
    _, heads, _, size = layout.shape
    column_bits = min((size // pieces.width - 1).bit_length(), _MOST_COLUMN_BITS)
    return {"heads": heads, "head_dim": size, "column_bits": column_bits}


def _pieces(leading: Layout, *others: Layout | None) -> Pieces:
    layouts = [layout for layout in (leading, *others) if layout is not None]
    return Pieces(leading.dtype, all(is_16b_aligned(x) and x.shape[3] * x.dtype.itemsize % 16 == 0 for x in layouts))


def _strided(*layouts: Layout | None) -> list[Any]:
    """The kernels' `Array` for each of a launch's tensors."""

    def fields(slot: int, layout: Layout) -> dict[str, Any]:
        strides = [stride * layout.dtype.itemsize for stride in layout.strides]
        return {"data": Address(slot), **dict(zip(("batch", "head", "token", "channel"), strides, strict=False))}

    return [layout and fields(slot, layout) for slot, layout in enumerate(layouts)]


def _with_tokens(like: Layout, tokens: int, order: Sequence[int] | None = None) -> Layout:
    return _dense((*like.shape[:2], tokens, like.shape[3]), like.dtype, order)


def _dense(shape: tuple[int, ...], dtype: torch.dtype, order: Sequence[int] | None = None) -> Layout:
    strides = torch.empty_permuted(shape, tuple(order or range(len(shape))), device="meta").stride()
    return Layout(shape, strides, dtype, aligned=True)
