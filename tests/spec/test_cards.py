"""What follows from a card's capability and the compiler at hand."""

import pytest

from anyattn._jit import compiler, nvrtc
from anyattn._jit.program import Program
from anyattn._spec.archs import Card

COMPILERS = ((12, 6), (12, 8), (12, 9), (13, 0))
CARDS = {
    # name: capability, KiB of shared memory for a block, and the target with each of COMPILERS
    "Tesla T4": ((7, 5), 64, "sm_75 sm_75 sm_75 sm_75"),
    "A100": ((8, 0), 163, "sm_80 sm_80 sm_80 sm_80"),
    "RTX 3090": ((8, 6), 99, "sm_86 sm_86 sm_86 sm_86"),
    "Jetson Orin": ((8, 7), 163, "sm_87 sm_87 sm_87 sm_87"),
    "RTX 4090": ((8, 9), 99, "sm_89 sm_89 sm_89 sm_89"),
    "H100": ((9, 0), 227, "sm_90a sm_90a sm_90a sm_90a"),
    "B200": ((10, 0), 227, "- sm_100 sm_100 sm_100"),
    "B300": ((10, 3), 227, "- sm_100 sm_103 sm_103"),
    "Jetson Thor": ((11, 0), 227, "- - - sm_110"),
    "RTX 5090": ((12, 0), 99, "- sm_120a sm_120a sm_120a"),
    "DGX Spark": ((12, 1), 99, "- sm_120 sm_121a sm_121a"),
    "a later minor version": ((12, 5), 99, "- sm_120 sm_121 sm_121"),
    "a later major version": ((14, 0), 99, "- - - -"),
}


def card(name, version):
    return Card(name, CARDS[name][0], 100, version)


@pytest.mark.parametrize("name", CARDS)
def test_target_and_shared_memory(name):
    _, shared_kib, targets = CARDS[name]
    assert [card(name, version).target or "-" for version in COMPILERS] == targets.split()
    assert card(name, (13, 0)).shared_bytes == 1024 * shared_kib


def test_only_hopper_counts_as_measured():
    assert [name for name in CARDS if card(name, (13, 0)).arch.verified] == ["H100"]


def test_without_a_compiler_a_supported_card_has_no_target():
    assert (card("H100", None).supported, card("H100", None).target) == (True, None)


@pytest.mark.parametrize(
    "unsupported",
    [Card("V100", (7, 0), 80, (12, 8)), Card("MI210", (9, 0), 104, (12, 8), rocm=True)],
    ids=lambda card: card.name,
)
def test_old_cards_and_rocm_get_no_kernels(unsupported):
    assert (unsupported.supported, unsupported.arch.verified, unsupported.target) == (False, False, None)


def test_of_7_5_only_those_with_tensor_cores_get_kernels():
    def targets(*names):
        return {Card(name, (7, 5), 40, (13, 0)).target for name in names}

    geforce = ("GTX 1630", "GTX 1650 Ti with Max-Q Design", "GTX 1660 SUPER", "MX450", "MX550")
    others = ("NVIDIA T400 4GB", "NVIDIA T550 Laptop GPU", "Quadro T1000", "Quadro T2000", "NVIDIA CMP 30HX")
    assert targets(*(f"NVIDIA GeForce {name}" for name in geforce), *others) == {None}
    geforce = ("RTX 2060", "RTX 2070 SUPER", "RTX 2080 Ti")
    others = ("Tesla T4", "NVIDIA T4G", "Tesla T10", "GRID T4-16Q", "Quadro RTX 4000", "TITAN RTX", "NVIDIA CMP 40HX")
    assert targets(*(f"NVIDIA GeForce {name}" for name in geforce), *others) == {"sm_75"}


@pytest.mark.parametrize("found", nvrtc.find_all(), ids=lambda found: "{}.{}".format(*found.version))
def test_each_installed_compiler_knows_the_targets_that_it_is_given(found, tmp_path):
    (tmp_path / "idle.cu").write_text('extern "C" __global__ void idle() {}')
    for target in filter(None, {card(name, found.version).target for name in CARDS}):
        assert f"for '{target}'" in compiler.compile_program(Program(tmp_path, "idle", "", 32, 0), target, found).log
