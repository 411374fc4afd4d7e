"""Shows that a change to the source leaves behaviour and machine code as they were. It needs no GPU.

python tests/tools/snapshot.py save before.json             on the commit before the change
python tests/tools/snapshot.py compare before.json          on the commit after it
python tests/tools/snapshot.py compare before.json plans    only some sections

`plans` has each launch's grid and parameter bytes, `choices` each route with its reason and tiles, and `surface` the
public signatures, op schemas and JSON keys. `code` has a hash of each kernel's machine code under each NVRTC, which
takes a quarter of an hour of processor time. `few-code` is a tenth of that.
"""

import collections
import contextlib
import dataclasses
import hashlib
import inspect
import io
import itertools
import json
import os
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch

import anyattn
from anyattn import cli
from anyattn._core import choice, runner_cache
from anyattn._core.tuned import table
from anyattn._jit import devices, nvrtc
from anyattn._mods import Alibi, Softcap
from anyattn._routes import cuda
from anyattn._spec.call import BlockShape, Layout

sys.path.insert(0, str(Path(__file__).parents[1]))
from support import descriptions
from tools import kernel_set
from tools.kernel_set import BF16, F16, F32, Case, Features

TUNING = Path(__file__).parents[1] / "core/tuning_v1.json"
FAMILIES = (("9.0", "wgmma"), ("8.9", "mma"))


def digest(*things):
    return hashlib.sha256(repr(things).encode()).hexdigest()[:12]


class Recorder:
    """A device that runs nothing. It notes each launch, with the layouts of the tensors that it is given."""

    driver_version = 0

    def __init__(self, card):
        self.card, self.programs, self.notes = card, [], []

    def is_capturing(self):
        return False

    def prepare(self, launches):
        def run(tensors):
            for launch in launches:
                program, grid, parameters, addresses, maps = vars(launch).values()
                slots = {address.slot for _, address in addresses} | {each.address.slot for _, each in maps}
                # A slot's number means nothing outside its plan. It only tells tensors of one layout apart.
                layouts = {slot: str(tensors[slot] is not None and Layout.of(tensors[slot])[:3]) for slot in slots}
                order = sorted(slots, key=lambda slot: (layouts[slot], slot))
                layouts = sorted(layouts.values())
                places = [(at, order.index(address.slot), address.offset) for at, address in sorted(addresses)]
                places += [(at, order.index(each[0].slot), each[0].offset, *each[1:]) for at, each in sorted(maps)]
                self.programs.append(program)
                self.notes.append(
                    digest(grid, program.threads, program.shared_bytes, bytes(parameters), places, layouts)
                )

        return run


def recorded(card, route, run):
    recorder = Recorder(card)
    runner_cache.clear()
    with (
        mock.patch.object(devices, "device_for", return_value=recorder),
        mock.patch("anyattn._core.self_check.needed", return_value=False),
        anyattn.settings(route=route, strict=True),
    ):
        run()
    return recorder


def integers(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def attend(case, batch=2, heads=(4, 4, 4), tokens=1024, packed=False, **keywords):
    """Makes the case's call through the public interface. No kernel runs, so the tensors' pages stay untouched."""
    _, _, precision, dtype, head_dim, head_dim_v, features = case
    queries, learns = 1 if features.decoding else tokens, features.gradients or features.recipe is not None
    shapes = zip(heads, (queries, tokens, tokens), (head_dim, head_dim, head_dim_v), strict=True)
    operands = [
        torch.empty(batch, count, length, channels - features.odd_size, dtype=dtype, requires_grad=learns)
        for count, length, channels in shapes
    ]
    if features.mask:
        shape = (batch, heads[0], queries, tokens) if features.mask[0] == "rows" else (batch, 1, 1, tokens)
        mask_dtype = {"bool": torch.bool, "input": dtype, "float": F32}[features.mask[1]]
        keywords["attn_mask"] = torch.empty(shape, dtype=mask_dtype)
    if size := features.block:
        lists, tiles = (batch, heads[0], -(-queries // size)), -(-tokens // size)
        sizes = {"key_sizes": integers(tiles), "query_sizes": integers(lists[2])}
        keywords["blocks"] = anyattn.Blocks(integers(*lists, 2), integers(*lists), size=size, **sizes)
    if features.recipe:
        output = anyattn.qat_attention(*operands, recipe=features.recipe, **keywords)
    else:
        keywords |= {"precision": precision, "enable_gqa": True, "softcap": 30.0 if features.softcap else None}
        if features.slopes:
            keywords |= {"alibi_slopes": torch.empty(batch, heads[0]), "align": "bottom_right"}
        if packed:
            operands = [operand[0].transpose(0, 1) for operand in operands]
            output = anyattn.varlen_attention(*operands, integers(batch + 1), integers(batch + 1), 9, 9, **keywords)
        else:
            output = anyattn.attention(*operands, **keywords)
    if learns:
        output = output[0] if isinstance(output, tuple) else output
        torch.autograd.grad(output, operands, torch.empty_like(output))


def sparse_steps(dtype, head_dim, precision):
    grid = anyattn.sparse.TileGrid((5, 10, 13))
    query, key, value, gate = torch.zeros(4, 1, 2, 650, head_dim, dtype=dtype)
    anyattn.sparse.video_sparse_attention(query, key, value, grid, gate=gate, precision=precision)
    anyattn.sparse.adaptive_attention(query, key, value, dense_keys=(0, 70), precision=precision)


def scenarios(cases):
    """Each is a name, a case for its GPU and route, and a function that makes the calls."""
    for case in cases:
        yield str(case), case, lambda case=case: attend(case)
    for dtype, head_dim, precision in ((BF16, 64, "exact"), (F16, 37, "int8"), (F32, 64, "fp16")):
        case = Case("8.9", "mma", precision, dtype, head_dim, head_dim, Features())
        yield f"sparse {case}", case, lambda case=case: sparse_steps(case.dtype, case[4], case.precision)
    case = Case("8.9", "mma", "exact", BF16, 64, 64, Features())
    yield f"packed {case}", case, lambda: attend(case, packed=True)


def run_time_scenarios():
    """Calls that differ from the covering cases in their parameters and not in their kernels."""
    kinds = [
        Features(),
        Features(("rows", "bool"), softcap=True, slopes=True),
        Features(("keys", "input"), odd_size=True),
        Features(("keys", "bool"), block=64),
        Features(("rows", "input"), block=128),
        Features(slopes=True, decoding=True),
    ]
    tables = {"key_lengths": integers(2), "sinks": torch.zeros(4), "return_lse": True}
    ways = {
        "causal": {"is_causal": True, "tokens": 5000},
        "window": {"window": (100, 7), "align": "bottom_right", "heads": (4, 2, 2)},
        "tables": tables,
        "packed": {"packed": True, "is_causal": True, **tables},
        "unlike heads": {"heads": (12, 2, 3)},
        "sliced": {"heads": (24, 8, 8), "tokens": 2**16},
    }
    arithmetics = [("exact", BF16, False), ("exact", F16, True), ("exact", F32, False), ("fp8", BF16, False)]
    for family, (precision, dtype, gradients), kind, way in itertools.product(FAMILIES, arithmetics, kinds, ways):
        case = Case(*family, precision, dtype, 128, 128, kind._replace(gradients=gradients))
        impossible = {
            "packed": kind.mask or kind.block,
            "unlike heads": gradients,
            "sliced": gradients or (kind.mask and kind.mask[0] == "rows"),
        }
        if not impossible.get(way):
            yield f"{way} {case}", case, lambda case=case, way=way: attend(case, **ways[way])
    for family, recipe, block, tokens in itertools.product(FAMILIES, kernel_set.RECIPES, (None, 64), (999, 2**15)):
        case = Case(*family, "exact", F16, 96, 64, Features(block=block, recipe=recipe))
        keywords = {"heads": (24, 8, 8), "tokens": tokens, "is_causal": True}
        yield f"{tokens} {case}", case, lambda case=case, keywords=keywords: attend(case, **keywords)


def plans_section():
    every = itertools.chain(scenarios(kernel_set.covering_cases()), run_time_scenarios())
    return {name: recorded(case.card_with((13, 0)), case.route, run).notes for name, case, run in every}


def machine_code(program, target, found):
    """Only the `.text` sections count: the symbol table changes with every name."""
    compiled = kernel_set.report(program, target, found)
    cubin = compiled.cubin
    (start,), (step, count, names) = struct.unpack_from("<Q", cubin, 40), struct.unpack_from("<3H", cubin, 58)
    sections = [struct.unpack_from("<I20xQQ", cubin, start + index * step) for index in range(count)]
    text = [
        cubin[at : at + size] for name, at, size in sections if cubin.startswith(b".text.", sections[names][1] + name)
    ]
    assert text
    return f"{digest(text)}, {compiled.registers} registers, {compiled.spill_bytes} spilled"


def code_section(cases, compilers):
    jobs = {}
    for found, (name, case, run) in itertools.product(compilers, scenarios(cases)):
        card = case.card_with(found.version)
        if card.target and not (case.precision == "fp4" and "block_scaled_mma" not in card.has):
            for index, program in enumerate(recorded(card, case.route, run).programs):
                jobs[f"{name}, launch {index}, NVRTC {found.version}"] = (program, card.target, found)
    distinct = list(dict.fromkeys(jobs.values()))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        hashes = dict(zip(distinct, pool.map(lambda job: machine_code(*job), distinct), strict=True))
    return {name: hashes[job] for name, job in jobs.items()}


def few_cases():
    """Every kernel file, and each loop with and without features."""
    heavy = Features(("rows", "input"), softcap=True, slopes=True)
    for family in FAMILIES:
        yield from (
            Case(*family, "exact", BF16, 128, 128, kind._replace(gradients=True)) for kind in (Features(), heavy)
        )
        yield from (Case(*family, "fp8", BF16, 128, 128, kind) for kind in (Features(), Features(block=64)))
        yield Case(*family, "int8", F16, 96, 128, heavy._replace(decoding=True))
        yield Case(*family, "exact", F32, 128, 128, Features())
    yield Case("12.0", "mma", "fp4", BF16, 128, 128, Features())
    yield Case("9.0", "wgmma", "exact", BF16, 128, 128, Features(recipe="nvfp4-v1"))


def described_calls():
    mask = descriptions.hollow(1, 1, 1, 1)
    features = {
        "plain": lambda queries, keys: {},
        "causal": lambda queries, keys: {"window_right": 0},
        "window": lambda queries, keys: {"window_left": 30, "window_right": 30},
        "mask": lambda queries, keys: {"mask": mask.new_empty(1, 1, queries, keys)},
        "softcap": lambda queries, keys: {"mods": (Softcap(30.0),)},
        "alibi": lambda queries, keys: {"mods": (Alibi(1),)},
        "tables": lambda queries, keys: {"has_key_lengths": True, "has_sinks": True},
        "lse": lambda queries, keys: {"return_lse": True},
        "packed": lambda queries, keys: {"sequences": 2},
        "blocks": lambda queries, keys: {"blocks": BlockShape(64, 1, 1, 9, False, False)},
        "dropout": lambda queries, keys: {"dropout_p": 0.1},
        "gradients": lambda queries, keys: {"needs_grad": True},
        "learnt": lambda queries, keys: {"needs_grad": True, "needs_torchs_grad": True},
        "repeatable": lambda queries, keys: {"needs_grad": True, "deterministic": True},
        "efficient": lambda queries, keys: {"torch_kernel": "memory-efficient"},
    }
    lengths = ((1, 4096), (48, 77), (1024, 1024), (16384, 16384))
    for (queries, keys), size, dtype, name in itertools.product(
        lengths, (16, 64, 128, 192, 320), (BF16, F32), features
    ):
        call = descriptions.call(queries, keys, size=size, dtype=dtype, **features[name](queries, keys))
        yield f"{queries}x{keys}x{size} {dtype} {name}", call


def chosen(call, card, precision, route, tuning):
    try:
        found = choice.choose(call, card, precision, route, tuning)
    except ValueError as error:
        return str(error)
    if found.route == "torch":
        return dataclasses.astuple(found.choice)
    tiles = [variant.tiles for variant in cuda.candidates(call, card, found.route, found.precision)]
    tiles.insert(0, found.tiles or tiles[0])
    return dataclasses.astuple(found.choice), [tuple(vars(each).values()) for each in tiles]


def choices_section():
    tuning = table.from_json(TUNING.read_bytes(), descriptions.card("8.9"))
    known = ("7.5", "8.0", "8.6", "8.7", "8.9", "9.0", "10.0", "10.3", "11.0", "12.0", "12.1")
    unknown = ("8.8", "8.10", "9.1", "10.1", "10.7", "11.1", "12.2", "13.0")
    cards = [descriptions.card(each, nvrtc=version) for each in known for version in ((12, 6), (12, 8), (13, 0))]
    cards += [
        *map(descriptions.card, unknown),
        descriptions.card("9.0", nvrtc=None),
        descriptions.card("9.0", rocm=True),
    ]
    ways = [(precision, None, ()) for precision in ("exact", "fp16", "int8", "fp8", "fp4")]
    ways += [("fp8", None, tuning), ("fp4", "mma", ()), ("exact", "wgmma", tuning)]
    calls, found = list(described_calls()), collections.defaultdict(list)
    for card, (name, call) in itertools.product(cards, calls):
        results = [chosen(call, card, *way) for way in ways]
        found[f"{card.name} {card.nvrtc} {card.rocm} {card.target} {name.split()[-1]}"].append(results)
    return {name: digest(results) for name, results in found.items()}


def keys_in(value, path=""):
    if isinstance(value, dict):
        return sorted({key for name, inner in value.items() for key in keys_in(inner, f"{path}.{name}")})
    return sorted({key for inner in value for key in keys_in(inner, path)}) if isinstance(value, list) else [path]


def surface_section():
    found = {}
    for module in (anyattn, anyattn.sparse, anyattn.distributed):
        for name in module.__all__:
            thing = getattr(module, name)
            members = inspect.getmembers(thing, inspect.isfunction) if inspect.isclass(thing) else []
            for suffix, function in [("", thing), *((f".{n}", f) for n, f in members if not n.startswith("_"))]:
                if callable(function):
                    parameters = inspect.signature(function).parameters.values()
                    found[name + suffix] = [f"{each.kind} {each.name}={each.default}" for each in parameters]
    found |= {name: str(getattr(torch.ops.anyattn, name).default._schema) for name in torch.ops.anyattn if "_v" in name}
    card = descriptions.card("8.9")
    found["tuning"] = table.to_json(table.from_json(TUNING.read_bytes(), card), card, {})
    with anyattn.audit() as audit:
        anyattn.attention(*torch.full((3, 1, 2, 9, 8), torch.nan), is_causal=True, softcap=3.0, return_lse=True)
    found["audit"] = keys_in(json.loads(audit.to_json())), audit.calls[0].features
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        cli.main(["info", "--json"])
    found["info"] = keys_in(json.loads(printed.getvalue()))
    return found


SECTIONS = {
    "plans": plans_section,
    "choices": choices_section,
    "surface": surface_section,
    "few-code": lambda: code_section(few_cases(), [nvrtc.find()]),
    "code": lambda: code_section(kernel_set.covering_cases(), nvrtc.find_all()),
}


def main(action, path, *names):
    taken = json.loads(json.dumps({name: SECTIONS[name]() for name in names or SECTIONS}))
    stored = json.loads(Path(path).read_text()) if action == "compare" or Path(path).exists() else {}
    if action == "save":
        Path(path).write_text(json.dumps(stored | taken, indent=1))
        return 0
    differences = 0
    for name, now in taken.items():
        changed = [key for key in {**stored[name], **now} if stored[name].get(key) != now.get(key)]
        for key in changed[:20]:
            print(f"  {key}\n    before: {stored[name].get(key)}\n    now:    {now.get(key)}")
        print(f"{name}: {len(changed)} of {len(now)} differ")
        differences += len(changed)
    return differences > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]) if sys.argv[1:2] in (["save"], ["compare"]) and sys.argv[2:] else __doc__)
