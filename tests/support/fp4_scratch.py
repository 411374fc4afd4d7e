"""Reads what the fp4 quantizing kernel leaves in a call's scratch memory, in the shapes of `nvfp4_reference`."""

import math
from unittest import mock

import torch

from anyattn._jit import devices
from support.nvfp4_reference import KEY_TILE, Operands, Quantized


def operands(target, query, key, value, *arguments, **keywords):
    """For head dims of 64 or 128. The values' `outer` includes the gain, and the queries' is off by a rounding."""
    launch, scratch = _quantizing_launch(target, query, key, value, *arguments, **keywords)
    (batch, heads, queries, size), key_heads = query.shape, key.shape[1]
    tiles, value_size = math.ceil(key.shape[2] / KEY_TILE), value.shape[3]

    def read(name, heads, rows, width):
        array = getattr(launch.parameters, name)
        start = dict(launch.addresses)[getattr(type(launch.parameters), name).offset].offset
        strides = array.batch, array.head, array.token, 1
        return scratch.as_strided((batch, heads, rows, width), strides, start).contiguous()

    def read_tiles(name, size):
        """A tile has its codes, then its scales."""
        tile = read(name, key_heads, tiles, KEY_TILE * size * 9 // 16)
        return tile.split([KEY_TILE * size // 2, KEY_TILE * size // 16], -1)

    tile_scales = read("tile_scales", key_heads, tiles, 20).view(torch.float32)[..., None]
    rows = read("row_scales", heads, queries, 8 + size // 16)
    query_outer = rows[..., :4].contiguous().view(torch.float32) * size**1.5 * math.log(2)
    rounded_query = _unpacked(read("query_out", heads, queries, size // 2), rows[..., 8:], query_outer)

    # Rows are in the order that makes a lane's scores adjacent keys. Scales come in words, 64 channels at a time.
    own = torch.arange(KEY_TILE)
    row = own // 32 * 32 + own % 8 // 2 * 8 + own % 32 // 8 * 2 + own % 2
    codes, scales = read_tiles("key_out", size)
    scales = scales.unflatten(-1, (-1, KEY_TILE, 4)).transpose(-3, -2).flatten(-2)
    rounded_key = _unpacked(
        codes.unflatten(-1, (KEY_TILE, -1))[..., row, :], scales[..., row, :], tile_scales[..., :1, :]
    )

    codes, scales = (x.unflatten(-1, (value_size, -1)) for x in read_tiles("value_out", value_size))
    return Operands(
        rounded_query,
        rounded_key,
        _unpacked(codes, scales, tile_scales[..., 4:, :]),
        None,
        read("query_means", heads, 1, 4 * size).view(torch.float32),
        read("key_means", key_heads, 1, 4 * size).view(torch.float32),
    )


def _unpacked(codes, scales, outer):
    nibbles = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)
    return Quantized(nibbles, scales.contiguous().view(torch.float8_e4m3fn).float(), outer)


def _quantizing_launch(target, *arguments, **keywords):
    """It must be the target's first call of its shape, since a plan is prepared once."""
    device, found = devices.device_for(target.device), []
    prepare = device.prepare

    def watched(launches):
        (quantizing,) = (launch for launch in launches if launch.program.name == "quantize_fp4")
        launcher = prepare(launches)

        def run(tensors):
            launcher(tensors)
            found.append((quantizing, tensors[-1].cpu()))

        return run

    with mock.patch.object(device, "prepare", watched):
        target.attention(*arguments, **keywords)
    return found[0]
