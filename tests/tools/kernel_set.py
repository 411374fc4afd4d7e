"""The kernels that calls can ask for, and their compilation with NVRTC.

python tests/tools/kernel_set.py            every kernel of every card, which takes hours of processor time
python tests/tools/kernel_set.py 8.9 12.0   those of some cards
python tests/tools/kernel_set.py covering   a set that covers them, in about half an hour of processor time
"""

import dataclasses
import itertools
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from anyattn._core.ops.sparse import SparseCall
from anyattn._core.ops.tolerance import WithinTolerance
from anyattn._jit import cache, compiler, discovery, nvrtc
from anyattn._mods import Alibi, Softcap
from anyattn._routes import cuda
from anyattn._routes.sparse_ops import JOIN, SELECT_ABOVE, SELECT_TOP, TILE, UNTILE
from anyattn._routes.sparse_ops.base import SparseProbe
from anyattn._spec.archs import Card
from anyattn._spec.call import BlockShape, Call, Layout
from anyattn._spec.settings import Settings

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
FAMILIES = [("9.0", "wgmma"), *((card, "mma") for card in ("8.0", "8.6", "8.9", "9.0", "10.0", "12.0", "12.1"))]
TURING = ("7.5", "mma")
TURING_ARITHMETICS = [("exact", F16), ("exact", BF16), ("exact", F32), ("fp16", F32), ("int8", F16)]
ARITHMETICS = [*itertools.product(("exact", "int8", "fp8"), (BF16, F16, F32)), ("fp16", F32)]
RECIPES = ("nvfp4-v1", "fastvideo")
SIZES = range(32, 257, 32)
PAGE_SIZES = (1, 16, 48, 256)
MASKS = [None, *itertools.product(("keys", "rows"), ("bool", "input", "float"))]

OLD_NVRTC = "_ANYATTN_OLD_NVRTC"
"""Names a folder into which pip has put NVRTC 12.6. One environment cannot hold both that and 12.8."""


class Features(NamedTuple):
    mask: tuple[str, str] | None = None
    softcap: bool = False
    slopes: bool = False
    decoding: bool = False
    odd_size: bool = False
    """A size that leaves rows out of line, for loads and for stores."""
    block: int | None = None
    gradients: bool = False
    recipe: str | None = None
    tolerance: bool = False
    """With every method that the call could get."""
    dropout: bool = False
    learnt_mask: bool = False
    page_size: int | None = None


class Case(NamedTuple):
    card: str
    route: str
    precision: str
    dtype: torch.dtype
    size: int
    value_size: int
    features: Features

    def __str__(self):
        named = (f"{name}={value}" for name, value in self.features._asdict().items() if value)
        return " ".join(
            (self.card, self.route, self.precision, str(self.dtype), f"{self.size}/{self.value_size}", *named)
        )

    def card_with(self, version):
        return Card(self.card, tuple(map(int, self.card.split("."))), 100, version)

    def call(self):
        features = self.features
        queries, keys = 1 if features.decoding else 4096, 4096
        size, value_size = self.size - features.odd_size, self.value_size - features.odd_size
        mask = None
        if features.mask:
            dtype = {"bool": torch.bool, "input": self.dtype, "float": F32}[features.mask[1]]
            mask = _dense((2, 4, queries, keys) if features.mask[0] == "rows" else (2, 1, 1, keys), dtype)
        call = Call(
            torch.device("cuda"),
            _dense((2, 4, queries, size), self.dtype),
            _dense((2, 4, keys, size), self.dtype),
            _dense((2, 4, keys, value_size), self.dtype),
            scale=0.1,
            mask=mask,
            blocks=features.block and BlockShape(features.block, 2, 4, 2, True, True),
            mods=(Softcap(30.0),) * features.softcap + (Alibi(1),) * features.slopes,
            needs_grad=features.gradients,
            mask_needs_grad=features.learnt_mask,
            dropout_p=0.1 * features.dropout,
            recipe=features.recipe,
        )
        if features.page_size is None:
            return call
        key, value = (_dense((64, 4, features.page_size, each), self.dtype) for each in (size, value_size))
        query, table = _dense((1, 4, queries, size), self.dtype), _dense((2, 32), torch.int32)
        return dataclasses.replace(call, query=query, key=key, value=value, page_table=table, sequences=2)

    def refusal(self, version=(13, 0)):
        return cuda.refusal(self.call(), self.card_with(version), self.route, self.precision)

    def variant(self, version=(13, 0)):
        return cuda.variant_for(self.call(), self.card_with(version), self.route, self.precision)


def _dense(shape, dtype):
    return Layout(shape, tuple(torch.Size(shape[axis + 1 :]).numel() for axis in range(len(shape))), dtype, True)


def compilers():
    """Every NVRTC that is installed, and the one in the folder that `OLD_NVRTC` names."""
    if not (folder := os.environ.get(OLD_NVRTC)):
        return nvrtc.find_all()
    apart = list(discovery.search(discovery.Machine(sys.platform == "win32", [Path(folder)], [], {}), None))
    assert apart, f"{OLD_NVRTC} is {folder}, which holds no NVRTC"
    return [*nvrtc.find_all(), *apart]


def sparse_programs(dtype, aligned):
    for op in (TILE, UNTILE, JOIN, SELECT_TOP, SELECT_ABOVE):
        call = SparseCall.of(*op.probe(SparseProbe(dtype, aligned)))
        yield from cuda.programs_of([op.plan(*call.layouts, **call.options)])


def plans_of(case, version):
    card, call = case.card_with(version), case.call()
    if call.recipe:
        return cuda.qat_plans(call, card, case.route)
    if case.features.tolerance:
        op = WithinTolerance(case.precision, 0.05, dense_tokens=(0, 1))
        return op.plans(call, card, op.choose(call, card, Settings(route=case.route)))
    packed = dataclasses.replace(call, sequences=2) if case.features == Features() else call
    return cuda.plans_for(packed, card, case.variant(version))


def report(program, target, found):
    """The compiled kernel with its ptxas log. Both come from the kernel cache while its sources stay the same."""
    key = f"report {compiler.fingerprint(program, target, found)}"
    if (stored := cache.read(key)) is not None:
        log, _, cubin = stored.partition(b"\0")
        return compiler.Compiled(cubin, log.decode())
    compiled = compiler.compile_program(program, target, found)
    cache.write(key, compiled.log.encode() + b"\0" + compiled.cubin)
    return compiled


def faults(case, found, done):
    """What is wrong with the case's kernels under this NVRTC. It skips those in `done`, and adds the rest."""
    card = case.card_with(found.version)
    if card.target is None or (case.precision == "fp4" and case.refusal(found.version)):
        return  # the NVRTC is too old for the card
    for program in cuda.programs_of(plans_of(case, found.version)):
        if (program, card.target, found.version) in done:
            continue
        done.add((program, card.target, found.version))
        compiled = report(program, card.target, found)
        checks = {
            f"spills {compiled.spill_bytes} bytes": compiled.spill_bytes,
            f"has a stack of {compiled.stack_bytes} bytes": compiled.stack_bytes and not compiled.spill_bytes,
            "has serialized wgmmas": compiled.serialized,
            f"wants {program.shared_bytes} bytes of shared memory": program.shared_bytes > card.shared_bytes,
            "has a warning": "warning" in compiled.log,
        }
        yield from (
            f"{case}: {program.name} {fault} with NVRTC {found.version}" for fault, bad in checks.items() if bad
        )


def every_case(cards):
    def is_offered(case):
        needs = [case, case._replace(precision="exact")] if case.features.tolerance else [case]
        return case.card != TURING[0] or not any(each.refusal() for each in needs)

    return filter(is_offered, _every_combination(cards))


def _every_combination(cards):
    flags = [(False, True)] * 4
    for family, arithmetic, sizes, features in itertools.product(
        [*FAMILIES, TURING],
        ARITHMETICS,
        itertools.product(SIZES, SIZES),
        itertools.product(MASKS, *flags, (None, 64, 128)),
    ):
        if not cards or family[0] in cards:
            case = Case(*family, *arithmetic, *sizes, Features(*features))
            yield case
            if case.precision == "exact" and case.dtype != F32:
                learns = bool(case.features.mask) and case.features.mask[1] != "bool"
                training = case.features._replace(gradients=True, learnt_mask=learns)
                yield from (case._replace(features=training._replace(dropout=on)) for on in (False, True))
                if family == TURING:
                    yield case._replace(features=case.features._replace(dropout=True))
            if case.precision == "exact" and case.dtype != F32 and features[0] is None and not any(features[4:]):
                yield from (case._replace(features=case.features._replace(page_size=size)) for size in PAGE_SIZES)
            if case.precision == "fp8" and case.card.startswith("12") and {*sizes} <= {64, 128}:
                yield case._replace(precision="fp4")
            if not case.features.decoding:
                yield case._replace(features=case.features._replace(tolerance=True))
            if case.precision == "exact" and max(sizes) <= 128 and not any(features[:4]):
                yield from (case._replace(features=case.features._replace(recipe=recipe)) for recipe in RECIPES)


def covering_cases():
    """Each row of each card's tile table, in each arithmetic, at the largest head dim and with the heaviest features
    that choose that row; size 128 with no feature; each pair of features in each family; and backward passes."""
    light = Features(("keys", "input"))
    heavy = Features(("rows", "input"), softcap=True, slopes=True)
    usual = [("exact", BF16), ("exact", F32), ("int8", F16), ("fp8", BF16)]
    for family in FAMILIES:
        # These have the tables of 8.9, 9.0 and 12.0, so one arithmetic is enough.
        arithmetics = usual[-1:] if family[0] in ("8.6", "10.0", "12.1") else usual
        yield from (Case(*family, *arithmetic, 128, 128, Features()) for arithmetic in usual)
        if family in (("9.0", "wgmma"), ("12.0", "mma")):
            yield from (Case(*family, precision, F32, 128, 128, Features()) for precision in ("int8", "fp8"))
            arithmetics = [*usual, ("fp16", F32)]
        for arithmetic in arithmetics:
            cases = [Case(*family, *arithmetic, size, size, kind) for size in SIZES for kind in (light, heavy)]
            if family[0] in ("9.0", "8.9", "12.1") and family != ("9.0", "mma") and arithmetic[1] != F32:
                yield from (Case(*family, *arithmetic, 128, 128, Features(block=block)) for block in (64, 128))
            yield from {case.variant().tiles: case for case in cases}.values()

    single = [
        {"mask": ("keys", "bool")},
        {"mask": ("rows", "bool")},
        {"mask": ("rows", "float")},
        {"block": 64},
        *({name: True} for name in ("softcap", "slopes", "decoding", "odd_size")),
    ]
    pairs = [
        Features(**first, **second) for first, second in itertools.combinations(single, 2) if set(first) != set(second)
    ]
    for family in (("9.0", "wgmma"), ("8.9", "mma")):
        for features, arithmetic in zip(pairs, itertools.cycle(ARITHMETICS)):
            yield Case(*family, *arithmetic, 96, 128, features)
    yield from backward_cases()
    yield from fp4_cases(light, heavy)
    yield from tolerance_cases()
    yield from paged_cases()
    yield from turing_cases(light, heavy)


def turing_cases(light, heavy):
    """It has no backward kernels and its own tile table, whose rows are covered as the others' are."""
    # fp16 and the `fp16` precision have the rows of bf16, and need no more registers.
    for arithmetic in (("exact", BF16), ("exact", F32), ("int8", F16)):
        cases = [Case(*TURING, *arithmetic, size, size, kind) for size in SIZES for kind in (light, heavy)]
        yield from {case.variant().tiles: case for case in cases if not case.refusal()}.values()
    yield from (Case(*TURING, *arithmetic, 128, 128, Features()) for arithmetic in TURING_ARITHMETICS)
    for features in (Features(block=64), Features(decoding=True, odd_size=True), Features(page_size=256)):
        yield Case(*TURING, "exact", F16, 128, 128, features)
    for features in (Features(dropout=True), Features(decoding=True, page_size=16)):
        yield Case(*TURING, "exact", BF16, 128, 128, features)
    yield Case(*TURING, "int8", BF16, 128, 128, Features(tolerance=True))


def paged_cases():
    """Each way to look pages up, in the kernels that have the fewest registers for it."""
    for family in (("9.0", "wgmma"), ("8.9", "mma")):
        for decoding, page_size in itertools.product((False, True), (16, 256)):
            yield Case(*family, "exact", BF16, 128, 128, Features(decoding=decoding, page_size=page_size))
        yield Case(*family, "exact", F16, 256, 256, Features(softcap=True, slopes=True, page_size=48))
    yield Case("9.0", "wgmma", "exact", BF16, 96, 96, Features(page_size=1))
    for card in ("8.0", "9.0", "12.0"):
        yield Case(card, "mma", "exact", BF16, 128, 128, Features(page_size=1))
    yield Case("8.0", "mma", "exact", BF16, 64, 64, Features(page_size=16))


def tolerance_cases():
    """Each is some twenty kernels, so these are only the shapes of video models."""
    yield Case("9.0", "wgmma", "fp8", BF16, 64, 64, Features(tolerance=True))
    for family in (("9.0", "wgmma"), ("8.9", "mma")):
        yield Case(*family, "fp8", BF16, 128, 128, Features(tolerance=True))


def fp4_cases(light, heavy):
    for card in ("12.0", "12.1"):
        yield from (Case(card, "mma", "fp4", BF16, size, size, Features()) for size in (64, 128))
    for features in (light, heavy, Features(block=64), Features(block=128)):
        yield Case("12.0", "mma", "fp4", BF16, 128, 128, features)
    for family in (("9.0", "wgmma"), ("8.9", "mma")):
        yield from (Case(*family, "exact", BF16, 128, 128, Features(recipe=recipe)) for recipe in RECIPES)
    yield Case("9.0", "wgmma", "exact", F16, 64, 64, Features(block=64, recipe=RECIPES[0]))
    yield Case("12.0", "mma", "exact", BF16, 128, 128, Features(recipe=RECIPES[0]))


def backward_cases():
    """Each costs two kernels more, so these are only the usual sizes and the features that need most registers."""
    plain, heavy = Features(), Features(("rows", "input"), softcap=True, slopes=True)
    usual = [(BF16, 128, 128, plain), (BF16, 128, 128, heavy), (BF16, 128, 128, Features(block=64))]
    others = [
        (F16, 64, 64, plain),
        (BF16, 128, 128, Features(("rows", "bool"))),
        (BF16, 128, 128, Features(block=128)),
        (BF16, 64, 64, heavy._replace(mask=("rows", "float"))),
        (F16, 96, 128, Features(("keys", "bool"), odd_size=True)),
        (BF16, 256, 256, plain),
        (BF16, 128, 128, Features(dropout=True)),
        (BF16, 128, 128, Features(softcap=True)),
        (F16, 64, 64, Features(("rows", "input"), dropout=True, learnt_mask=True)),
    ]
    for family, kinds in {
        ("9.0", "wgmma"): usual + others,
        ("8.9", "mma"): usual + others,
        ("8.0", "mma"): usual,
        ("12.0", "mma"): usual + others[:1],
        ("9.0", "mma"): usual[:1],
        ("8.6", "mma"): usual[:1],
        ("10.0", "mma"): usual[:1],
    }.items():
        yield from (Case(*family, "exact", *kind[:3], kind[3]._replace(gradients=True)) for kind in kinds)


def arithmetic_cases():
    """A small set: each arithmetic of each card, and in each family the features with instructions of their own."""
    usual = [("exact", BF16), ("exact", F32), ("int8", F16), ("fp8", BF16)]
    for family in [*FAMILIES, ("8.7", "mma")]:
        yield from (Case(*family, *arithmetic, 64, 64, Features()) for arithmetic in usual)
    yield from (Case(*TURING, *arithmetic, 64, 64, Features()) for arithmetic in TURING_ARITHMETICS)
    yield Case(*TURING, "exact", BF16, 64, 64, Features(decoding=True, page_size=16))
    yield Case("12.0", "mma", "fp4", BF16, 64, 64, Features())
    heavy = Features(("rows", "bool"), softcap=True, slopes=True, odd_size=True, block=64)
    for family in (("9.0", "wgmma"), ("8.9", "mma")):
        yield Case(*family, "fp8", BF16, 128, 128, Features())
        yield Case(*family, "fp16", F32, 64, 64, Features(decoding=True))
        yield Case(*family, "exact", F16, 64, 64, Features(decoding=True, page_size=16))
        yield Case(*family, "exact", F16, 64, 64, heavy._replace(gradients=True))
        yield Case(
            *family, "exact", BF16, 64, 64, Features(("rows", "input"), gradients=True, dropout=True, learnt_mask=True)
        )
        yield Case(*family, "exact", BF16, 64, 64, Features(recipe=RECIPES[0]))
    yield Case("8.9", "mma", "exact", BF16, 64, 64, Features(tolerance=True))


def compile_all(cases):
    done, count = set(), 0
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        jobs = itertools.product(cases, compilers())
        while batch := list(itertools.islice(jobs, 1000)):
            for fault in itertools.chain.from_iterable(pool.map(lambda job: list(faults(*job, done)), batch)):
                print(fault, flush=True)
                count += 1
    print(f"{len(done)} kernels compiled, with {count} faults")
    return count


if __name__ == "__main__":
    sys.exit(compile_all(covering_cases() if sys.argv[1:] == ["covering"] else every_case(sys.argv[1:])) > 0)
