"""`anyattn verify` on the CPU and in the emulator, with right results and with wrong ones."""

import json
import shutil
from unittest import mock

import pytest
import torch

import anyattn
from anyattn._spec.precisions import PRECISIONS
from anyattn.cli import checks, coverage, main, tolerance_checks
from anyattn.cli.accuracy import Errors
from anyattn.cli.tolerance_checks import CAUSAL, GAUSSIAN, PADDED, SPARSE
from emulator import emulate

FP4_CASES = {"plain", "causal", "odd lengths", "large values", "masked", "packed", "decoding", "blocks"}
CASES = FP4_CASES | {"outliers", "sink"}


@pytest.fixture
def verify(capsys):
    def verify(*flags):
        status = main(["verify", "--device", "cpu", "--json", *flags])
        return status, json.loads(capsys.readouterr().out, parse_constant=pytest.fail)

    return verify


@pytest.fixture
def without_tolerance(monkeypatch):
    monkeypatch.setattr(tolerance_checks, "checks_for", lambda *given: ())


@pytest.fixture
def only_tolerance(monkeypatch):
    monkeypatch.setattr("anyattn.cli.verify.checks_for", lambda *given: ())


def spoil(monkeypatch, change):
    attention = anyattn.attention
    monkeypatch.setattr(anyattn, "attention", lambda *given, **keywords: change(attention(*given, **keywords)))


def failed_cases(report):
    return {check["case"] for check in report["checks"] if not check["passed"]}


def test_the_torch_route_passes(verify):
    status, report = verify()
    assert (status, report["passed"]) == (0, True)
    assert {(check["route"], check["precision"]) for check in report["checks"]} == {("torch", "exact")}
    assert {check["shape"]["dtype"] for check in report["checks"]} == {"fp16", "bf16", "fp32"}
    assert {check["case"] for check in report["checks"]} == CASES | {SPARSE, PADDED, GAUSSIAN}
    assert all(0 < check["relative_l2"] <= check["limit"] for check in report["checks"])
    assert all(check["limit"] < 0.01 for check in report["checks"] if check["case"] in CASES)
    assert "CPU" in report["notes"][0]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="the emulator needs g++")
@pytest.mark.parametrize(("card", "precision", "least_error"), [("8.9", "fp8", 0.005), ("12.0", "fp4", 0.05)])
@pytest.mark.usefixtures("without_tolerance")
def test_a_card_is_verified_on_the_routes_that_it_has(verify, card, precision, least_error):
    with emulate(card):
        status, report = verify("--precision", precision, "--dtype", "bf16")
    assert (status, len(report["checks"])) == (0, len(FP4_CASES if precision == "fp4" else CASES))
    assert {(check["route"], check["precision"]) for check in report["checks"]} == {("mma", precision)}
    assert all(check["relative_l2"] > least_error for check in report["checks"]), "finer arithmetic stood in"


@pytest.mark.slow
@pytest.mark.usefixtures("without_tolerance")
def test_turing_is_verified_in_bf16(verify):
    with emulate("7.5"):
        status, report = verify("--route", "mma", "--precision", "exact", "--dtype", "bf16")
    assert (status, {check["case"] for check in report["checks"]}) == (0, CASES)


def test_fp4_does_not_take_the_features_from_fp8():
    made = list(checks.checks_for(("exact", "int8", "fp8", "fp4"), ("fp16", "bf16")))
    assert {check.precision for check in made if check.case == "masked"} == {"exact", "fp8", "fp4"}


@pytest.mark.usefixtures("without_tolerance")
def test_a_slightly_wrong_result_fails(monkeypatch, capsys):
    spoil(monkeypatch, lambda output: output * 1.0001)
    assert main(["verify", "--device", "cpu", "--dtype", "fp32"]) == 1
    text = capsys.readouterr().out
    assert "FAILED torch exact, causal" in text
    assert "9 of 10 checks failed" in text


@pytest.mark.usefixtures("without_tolerance")
def test_a_fault_in_torch_does_not_widen_the_limit(monkeypatch, verify):
    theirs = checks.scaled_dot_product_attention
    monkeypatch.setattr(checks, "scaled_dot_product_attention", lambda *given, **more: 2 * theirs(*given, **more))
    spoil(monkeypatch, lambda output: output * 1.01)
    assert failed_cases(verify("--dtype", "fp32")[1]) == CASES - {"packed"}


def test_a_nan_fails_and_leaves_valid_json(monkeypatch, verify):
    spoil(monkeypatch, lambda output: output.index_fill(2, torch.tensor([0]), torch.nan))
    status, report = verify("--dtype", "fp32")
    assert (status, failed_cases(report)) == (1, CASES - {"packed"} | {SPARSE, PADDED, GAUSSIAN})


def test_a_dropped_mask_fails(monkeypatch, verify):
    attention = anyattn.attention
    monkeypatch.setattr(anyattn, "attention", lambda *given, **keywords: attention(*given[:3], **keywords))
    status, report = verify("--dtype", "fp32")
    assert (status, failed_cases(report)) == (1, {"masked", PADDED})


@pytest.mark.usefixtures("without_tolerance")
def test_dropped_blocks_fail(monkeypatch, verify):
    attention = anyattn.attention
    monkeypatch.setattr(anyattn, "attention", lambda *given, **more: attention(*given, **more | {"blocks": None}))
    status, report = verify("--dtype", "fp32")
    assert (status, failed_cases(report)) == (1, {"blocks"})


@pytest.mark.usefixtures("without_tolerance")
def test_an_exception_fails_its_own_check_only(monkeypatch, verify):
    monkeypatch.setattr(anyattn, "varlen_attention", lambda *given, **keywords: 1 / 0)
    status, report = verify("--dtype", "fp32")
    assert (status, failed_cases(report)) == (1, {"packed"})
    assert any("ZeroDivisionError" in str(check["failure"]) for check in report["checks"])


def test_a_fall_back_cannot_pass_for_a_kernel(monkeypatch, verify):
    monkeypatch.setattr(coverage, "typical_refusal", lambda *given: None)
    status, report = verify("--route", "mma", "--precision", "int8", "--dtype", "bf16")
    assert (status, failed_cases(report)) == (1, CASES | {SPARSE, PADDED, GAUSSIAN, CAUSAL})


@pytest.mark.parametrize(("share_of_limit", "expected_status"), [(0.9, 0), (1.1, 1)])
@pytest.mark.usefixtures("without_tolerance")
def test_a_lossy_precision_is_held_to_its_limit(monkeypatch, verify, share_of_limit, expected_status):
    monkeypatch.setattr(coverage, "typical_refusal", lambda *given: None)
    spoil(monkeypatch, lambda output: output * (1 + share_of_limit * PRECISIONS["int8"].error_limit))
    assert verify("--route", "torch", "--precision", "int8", "--dtype", "fp32")[0] == expected_status


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="the emulator needs g++")
@pytest.mark.usefixtures("only_tolerance")
def test_the_kernels_skip_tiles_and_mix_precisions_within_the_tolerance(verify):
    with emulate("9.0"), mock.patch("anyattn._core.self_check.needed", return_value=False):
        status, report = verify("--route", "wgmma", "--precision", "fp8")
    found = {check["case"]: check for check in report["checks"]}
    assert (status, set(found)) == (0, {SPARSE, PADDED, GAUSSIAN, CAUSAL})
    assert all(found[case]["tiles_kept"] < 0.5 and found[case]["relative_l2"] > 0.02 for case in (SPARSE, PADDED))
    assert (found[GAUSSIAN]["tiles_kept"], found[GAUSSIAN]["heads"]["fp8"]) == (1, 0)
    assert found[CAUSAL]["heads"] == {"fp8": 1, "exact": 1}


@pytest.mark.usefixtures("only_tolerance")
def test_torchs_exact_result_cannot_pass_for_a_tolerance(monkeypatch, capsys):
    monkeypatch.setattr(coverage, "typical_refusal", lambda *given: None)
    settings = anyattn.settings
    monkeypatch.setattr(anyattn, "settings", lambda **keywords: settings(route="torch"))
    assert main(["verify", "--device", "cpu", "--route", "mma", "--precision", "fp8", "--dtype", "fp32"]) == 1
    text = capsys.readouterr().out
    assert text.count("the call ran on torch") == 4
    assert "4 of 4 checks failed" in text


@pytest.mark.parametrize(
    ("case", "tiles_kept", "heads", "why"),
    [
        (SPARSE, None, None, "did not sample"),
        (SPARSE, None, {"fp8": 2}, "100% of the tiles"),
        (PADDED, 0.51, {"fp8": 2}, "51% of the tiles"),
        (SPARSE, 0.3, {"fp8": 0, "exact": 2}, "no head ran in fp8"),
        (CAUSAL, None, {"fp8": 0, "exact": 2}, "no head ran in fp8"),
    ],
)
def test_a_dense_or_finer_run_cannot_pass_for_a_tolerance(case, tiles_kept, heads, why):
    (check,) = (check for check in tolerance_checks.checks_for(["fp8"], ["bf16"]) if check.case == case)
    assert why in tolerance_checks.left_undone(check, "mma", mock.Mock(route="mma", tiles_kept=tiles_kept, heads=heads))


@pytest.mark.usefixtures("only_tolerance")
@pytest.mark.parametrize(("error", "failing"), [(0.045, set()), (0.055, {SPARSE, PADDED, GAUSSIAN})])
def test_each_head_is_held_to_the_tolerance(monkeypatch, verify, error, failing):
    spoil(monkeypatch, lambda output: output * torch.tensor([1, 1 + error]).view(2, 1, 1))
    assert failed_cases(verify("--dtype", "fp32")[1]) == failing


def test_the_tolerance_setting_reaches_no_other_check():
    for check in checks.checks_for(["int8"], ["bf16"]):
        with anyattn.settings(tolerance=0.5), anyattn.audit() as audit:
            checks.PreparedCheck(check, torch.device("cpu")).attend()
        assert "skipped" not in audit.calls[0].reason


def test_every_check_pools_enough_for_the_limits():
    shapes = {check.shape for check in checks.checks_for(("exact", "fp16", "int8", "fp8"), ("fp16", "bf16", "fp32"))}
    assert {shape.head_dim for shape in shapes} == {64, 128}
    for shape in shapes:
        rows = shape.batch * shape.heads * shape.queries
        assert rows >= 256
        assert rows * shape.head_dim >= 32768


def test_the_three_measures_of_error():
    errors = Errors.of(torch.tensor([4.0, 3.0]), torch.tensor([3.0, 4.0], dtype=torch.float64))
    assert (errors.largest, errors.relative_l2, errors.cosine) == pytest.approx((1, 2**0.5 / 5, 24 / 25))
