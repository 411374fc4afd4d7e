"""`anyattn tune` on an emulated GPU. The kernels really run; a fake clock says how long they take."""

import json
from types import SimpleNamespace

import pytest
import torch

import anyattn
from anyattn._core.tuned import store
from anyattn._core.tuned.table import Case, Winner, stored_tiles
from anyattn._jit import compiler, nvrtc
from anyattn._jit.program import KernelError
from anyattn._routes import cuda, fallback
from anyattn._routes.cuda import config
from anyattn._routes.cuda.plan import programs_of
from anyattn._routes.cuda.steps import clear
from anyattn.cli import accuracy, inputs, main, timing
from anyattn.cli.shapes import Shape
from anyattn.cli.tune import candidates, schedule, tuner
from emulator import emulate
from support.descriptions import call, card

HEAD_DIM, TOKENS = 32, 80
DEFAULT, SECOND, THIRD = 0, 1, 2


class Rig:
    """An sm_86 GPU with three tile shapes in `exact`, each of which can be made slow or faulty."""

    def __init__(self, device, monkeypatch, capsys):
        self.device, self._capsys = device, capsys
        self.now, self.torch_ms, self.milliseconds = 0.0, 10, [9, 7, 8]
        self.spills, self.refused, self.faults = {}, set(), {}
        self.last = None
        """The rank of the tiles that ran last."""
        offered, plan, torch_plan = cuda.candidates, cuda.plans_for, fallback.plan

        def first_three(*given):
            return offered(*given)[:3]

        def rank_of(described, chosen):
            return first_three(described, device.card, "mma", "exact").index(chosen)

        def kernel_plans(described, given, chosen):
            (real,), rank = plan(described, given, chosen), rank_of(described, chosen)
            spilled[config.forward(chosen)] = self.spills.get(rank, 0)
            return (SimpleNamespace(**vars(real), load=lambda *where: self._load(real, described, rank, where)),)

        def timed_torch(described):
            run = torch_plan(described)
            return lambda tensors: self._after(self.torch_ms, run(tensors))

        spilled, clock = {}, SimpleNamespace(perf_counter=lambda: self.now)
        for module, name, value in (
            (timing, "time", clock),
            (schedule, "time", clock),
            (schedule, "LENGTHS", (schedule.Length(TOKENS, 64, 200),)),
            (schedule, "_MOST_HEADS", 2),
            (tuner, "tuned_for", lambda inputs: ("exact",)),
            (tuner, "_FINAL_ROUNDS", 1),
            (compiler, "spill_bytes", lambda program, target: spilled[program]),
            (cuda, "candidates", first_three),
            (cuda, "plans_for", kernel_plans),
            (fallback, "plan", timed_torch),
        ):
            monkeypatch.setattr(module, name, value)

    def _after(self, milliseconds, result):
        self.now += milliseconds / 1000
        return result

    def _load(self, plan, described, rank, where):
        if rank in self.refused:
            raise KernelError("the compiler gave up")
        run = plan.load(*where)

        def timed(tensors):
            result, self.last = run(tensors), rank
            self.faults.get(rank, lambda *given: None)(described, result[0])
            return self._after(self.milliseconds[rank], result)

        return timed

    def command(self, *words, status=0):
        assert main([*words, "--device", "cpu"]) == status
        return self._capsys.readouterr()

    def tune(self, *flags, status=0):
        return json.loads(self.command("tune", "--json", "--size", str(HEAD_DIM), *flags, status=status).out)

    def winners(self):
        """The rank of each saved case's tiles."""
        offered = cuda.candidates(call(size=HEAD_DIM), self.device.card, "mma", "exact")
        tiles = [stored_tiles(each.tiles) for each in offered]
        return [tiles.index(case.winners[0].tiles) for case in store.load(self.device.card).table]


@pytest.fixture
def rig(request, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(store, "path_for", lambda card: tmp_path / "tuned" / "card.json")
    with emulate(getattr(request, "param", "8.6")) as device:
        yield Rig(device, monkeypatch, capsys)


def test_the_fastest_tiles_are_saved_used_and_reset(rig):
    operands = [torch.randn(1, 2, 150, HEAD_DIM, generator=torch.Generator().manual_seed(n)).half() for n in range(3)]
    anyattn.attention(*operands)
    assert rig.last is None

    printed = rig.command("tune", "--size", str(HEAD_DIM))
    assert all(words in printed.out for words in ("64-200 causal", "1.43x mma", "Saved 2 cases"))
    assert f"timing 1x2x{TOKENS}x{HEAD_DIM} bf16, causal" in printed.err
    assert rig.winners() == [SECOND, SECOND]
    assert "card.json (2 cases" in rig.command("info").out

    choice, rig.last = anyattn.explain(*operands), None
    assert (choice.route, "`anyattn tune`" in choice.reason) == ("mma", True)
    with anyattn.settings(strict=True):
        output = anyattn.attention(*operands)
    assert rig.last == SECOND
    expected = torch.nn.functional.scaled_dot_product_attention(*(operand.double() for operand in operands))
    assert (output - expected).norm() / expected.norm() < 5e-4

    assert "Removed" in rig.command("tune", "--reset").out
    assert anyattn.explain(*operands).route == "torch"
    assert json.loads(rig.command("tune", "--reset", "--json").out)["removed"] is False
    assert "`anyattn tune` makes one" in rig.command("info").out


@pytest.mark.slow
@pytest.mark.parametrize("rig", ["7.5"], indirect=True)
def test_turing_is_timed_in_fp16_and_bf16_gets_its_tiles(rig):
    rig.torch_ms = 7.3  # Ours leads by less than what fp16 loses to bf16 on other GPUs.
    assert f"timing 1x2x{TOKENS}x{HEAD_DIM} fp16, causal" in rig.command("tune", "--size", str(HEAD_DIM)).err
    for dtype in (torch.float16, torch.bfloat16):
        rig.last = None
        with anyattn.settings(strict=True):
            anyattn.attention(*torch.randn(3, 1, 2, 150, HEAD_DIM, dtype=dtype))
        assert rig.last == SECOND


def test_info_shows_the_routes_that_the_table_gives(rig):
    def route_of_plain_calls():
        return json.loads(rig.command("info", "--json").out)["features"]["bf16 inputs"]["exact"]["route"]

    assert route_of_plain_calls() == "torch"
    tiles = cuda.variant_for(call(), rig.device.card, "mma", "exact").tiles
    case = Case("16-bit", 128, False, 1024, None, 0, 10.0, (Winner("mma", "exact", stored_tiles(tiles), 5.0),))
    store.save((case,), rig.device.card, store.path_for(rig.device.card), {})
    assert route_of_plain_calls() == "mma"


def test_the_usual_tiles_keep_a_near_tie(rig):
    rig.milliseconds = [9, 8.9, 9.5]
    rig.tune()
    assert rig.winners() == [DEFAULT, DEFAULT]


def spoil(where):
    return lambda described, output: output.mul_(1.02) if where(described) else None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("field", "value", "why"),
    [
        ("spills", {SECOND: 400, THIRD: 8}, "spills 400 bytes"),
        ("refused", {SECOND}, "the compiler gave up"),
        (
            "faults",
            {SECOND: spoil(lambda described: described.window_right == 0 and not described.has_sinks)},
            "causal",
        ),
        ("faults", {SECOND: spoil(lambda described: described.has_key_lengths)}, "is off by"),
        ("faults", {SECOND: spoil(lambda described: described.dtype == torch.float16)}, "is off by"),
        ("faults", {SECOND: lambda described, output: output[0, 1, 9].fill_(torch.nan)}, "off by nan"),
    ],
    ids=["spills", "no compile", "wrong on a later shape", "wrong at the edges", "wrong in fp16", "NaN"],
)
def test_an_unfit_candidate_wins_nothing(rig, field, value, why):
    setattr(rig, field, value)
    (dropped,) = rig.tune()["dropped"]
    assert why in dropped["why"]
    assert rig.winners() == [THIRD, THIRD]


def test_wrong_results_from_the_usual_tiles_are_a_failure(rig):
    rig.faults = {DEFAULT: spoil(lambda described: True)}
    assert "WRONG 16-bit at size 32, mma exact" in rig.command("tune", "--size", str(HEAD_DIM), status=1).out


def test_a_fault_on_the_card_ends_the_run_and_keeps_what_was_finished(rig):
    def fault(described, output):
        if described.head_dim == 24:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")

    rig.faults = {THIRD: fault}
    report = rig.tune("24", "16", status=1)
    assert all(words in report["failure"] for words in ("size 24", "mma exact rows=", "illegal memory access"))
    assert {case.head_dim for case in store.load(rig.device.card).table} == {HEAD_DIM}


def test_a_shape_that_does_not_fit_spares_the_next(rig, monkeypatch):
    gaussians = inputs.gaussians

    def scarce(shape, device):
        if not shape.causal:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return gaussians(shape, device)

    monkeypatch.setattr(inputs, "gaussians", scarce)
    report = rig.tune()
    assert report["out_of_memory"] == [f"1x2x{TOKENS}x{HEAD_DIM} bf16"]
    assert list(report["heats"]) == [f"1x2x{TOKENS}x{HEAD_DIM} bf16, causal"]
    assert [case["causal"] for case in report["cases"]] == [True]


def test_a_run_stops_at_its_budget_and_adds_to_the_table(rig):
    rig.tune()
    rig.milliseconds = [900, 800, 700]
    report = rig.tune("24", "--seconds", "5")
    assert report["out_of_time"] == ["some shapes of 16-bit at size 32", "16-bit at size 24"]
    assert [case.causal for case in store.load(rig.device.card).table] == [True, False]
    assert rig.winners() == [SECOND, THIRD]


def test_a_slow_compiler_leaves_time_for_the_usual_tiles(rig, monkeypatch):
    def slow(program, target):
        rig.now += 230
        return 0

    monkeypatch.setattr(tuner, "_MOST_COMPILERS", 1)
    monkeypatch.setattr(compiler, "spill_bytes", slow)
    report = rig.tune()
    assert report["out_of_time"] == ["some tiles of 16-bit at size 32"]
    assert rig.winners() == [DEFAULT, DEFAULT]
    assert report["seconds"] < 240


def test_a_damaged_table_is_reported_and_replaced(rig):
    path = store.path_for(rig.device.card)
    path.parent.mkdir()
    path.write_text("{")
    assert "is not JSON" in rig.command("info").out
    rig.milliseconds = [1, 2, 3]
    with anyattn.settings(strict=True):
        rig.tune()
    assert rig.winners() == [DEFAULT, DEFAULT]


@pytest.mark.parametrize(
    ("line", "message"),
    [("--reset --size 64", "takes no --size"), ("--size 512", "up to 256"), ("--size 32", "cannot be written")],
)
def test_wrong_usage_is_explained_before_any_work(rig, line, message, capsys):
    store.path_for(rig.device.card).parent.touch()
    with pytest.raises(SystemExit, match="2"):
        main(["tune", "--device", "cpu", *line.split()])
    assert message in capsys.readouterr().err
    assert not rig.device.launched


def test_without_a_card_there_is_nothing_to_tune(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["tune", "--device", "cpu"])
    assert "nothing to tune" in capsys.readouterr().err


@pytest.mark.parametrize("capability", ["8.0", "8.6", "8.9", "9.0", "12.0"])
def test_every_candidate_of_a_full_run_has_a_plan(capability):
    given = card(capability)
    for family in schedule.families(None, None):
        shape = schedule.shape_of(family, schedule.LENGTHS[0], False, given)
        described = candidates.describe(shape, torch.device("cuda"))
        offered = candidates.candidates(described, given, tuner.tuned_for(family.inputs))
        classes = {(each.route, each.precision) for each in offered}
        assert {each.route for each in offered} == ({"wgmma", "mma"} if capability == "9.0" else {"mma"})
        assert [each.is_default for each in offered] == [index < len(classes) for index in range(len(offered))]
        for each in offered:
            assert (
                sum(program.name.startswith("forward") for program in programs_of([each._plan(described, given)])) == 1
            )


@pytest.mark.skipif(nvrtc.find() is None, reason="needs NVRTC")
def test_a_candidate_is_compiled_once(monkeypatch, tmp_path):
    monkeypatch.setenv("ANYATTN_CACHE_DIR", str(tmp_path))
    assert compiler.spill_bytes(clear.PROGRAM, "sm_86") == 0
    monkeypatch.setattr(compiler, "compile_program", None)
    assert compiler.spill_bytes(clear.PROGRAM, "sm_86") == 0
    assert compiler.cubins([clear.PROGRAM], "sm_86")[0].startswith(b"\x7fELF")


@pytest.mark.gpu
def test_a_real_card_is_tuned(monkeypatch, tmp_path, capsys):
    offered = cuda.candidates
    monkeypatch.setattr(cuda, "candidates", lambda *given: offered(*given)[:2])
    monkeypatch.setattr(store, "path_for", lambda card: tmp_path / "card.json")
    monkeypatch.setattr(schedule, "LENGTHS", (schedule.Length(1024, 768, 1535),))
    try:
        assert main(["tune", "--json", "--size", "128"]) == 0
        report = json.loads(capsys.readouterr().out)
        assert not [each for each in report["dropped"] if each["wrong"]]
        assert {winner["precision"] for winner in report["cases"][0]["winners"]} == {"exact", "int8", "fp8"}
        operands = inputs.gaussians(Shape.of(1, 48, 1000, 128), torch.device("cuda"))
        with anyattn.settings(route="mma", strict=True):
            assert "`anyattn tune`" in anyattn.explain(*operands).reason
            output = anyattn.attention(*operands)
        assert accuracy.Errors.of(output, accuracy.reference(operands)).relative_l2 < 4e-3
    finally:
        store.forget()
