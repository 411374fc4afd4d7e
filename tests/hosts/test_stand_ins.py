"""How stand-ins are found, what they say of themselves, and how they share a package with an installed original."""

import importlib
import importlib.metadata
import importlib.util
import inspect
import pkgutil
import runpy
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch

from _anyattn_site import overlap
from anyattn import _compat
from anyattn.hosts.stand_ins import NAMES, enabled, faster_original, stand_in
from support import standing_in, watch

PROJECT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def _undone():
    with standing_in.undone():
        yield


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.syspath_prepend(tmp_path)

    return write


def test_enabling_and_probing_import_no_torch():
    done = watch.fresh_python(
        "import sys, importlib.metadata, importlib.util\n"
        "from anyattn.hosts.stand_ins import NAMES, stand_in\n"
        "stand_in(*NAMES)\n"
        "names = set(NAMES) - {'flash_attn_2'}\n"
        "assert all(importlib.util.find_spec(name) and importlib.metadata.version(name) for name in names)\n"
        "assert 'torch' not in sys.modules"
    )
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    ("name", "package", "distribution", "version"),
    [
        ("sageattention", "sageattention", "sageattention", "2.2.0+anyattn"),
        ("sageattn3", "sageattn3", "sageattn3", "1.0.0+anyattn"),
        ("xformers", "xformers", "xformers", "0.0.33.post2+anyattn"),
        ("flash_attn", "flash_attn", "flash-attn", "2.8.4+anyattn"),
        ("flash_attn_2", "flash_attn", "flash-attn", "2.8.4+anyattn"),
        ("flash_attn", "flash_attn_interface", "flash-attn-3", "3.0.0+anyattn"),
        ("flash_attn", "flash_attn_3", "flash-attn-3", "3.0.0+anyattn"),
        ("fastvideo_kernel", "fastvideo_kernel", "fastvideo-kernel", "0.3.2+anyattn"),
        ("fastvideo_kernel", "attn_qat_infer", "fastvideo-kernel", "0.3.2+anyattn"),
        ("spas_sage_attn", "spas_sage_attn", "spas-sage-attn", "0.1.0+anyattn"),
        ("block_sparse_attn", "block_sparse_attn", "block-sparse-attn", "0.0.2+anyattn"),
    ],
)
def test_each_is_opt_in_and_answers_for_its_distribution(name, package, distribution, version):
    def ours():
        return [each.name for each in importlib.metadata.distributions(name=distribution) if "anyattn" in each.version]

    stand_in(*(other for other in NAMES if not overlap(name, other)))
    assert ours() == []
    assert "anyattn" not in str(getattr(importlib.util.find_spec(package), "loader", None))
    stand_in(name, name)
    assert ours() == [distribution]
    assert importlib.metadata.version(distribution.replace("-", "_").upper()) == version
    assert importlib.import_module(package).__version__ == version
    assert importlib.util.find_spec(package).name == package


def test_import_names_map_to_distributions():
    stand_in("flash_attn")
    found = importlib.metadata.packages_distributions()
    assert (found["flash_attn"][0], found["flash_attn_interface"][0]) == ("flash-attn", "flash-attn-3")


def test_flash_attn_2_leaves_version_3_alone():
    stand_in("flash_attn_2")
    assert importlib.util.find_spec("flash_attn_interface") is importlib.util.find_spec("flash_attn_3") is None
    assert not list(importlib.metadata.distributions(name="flash-attn-3"))
    assert enabled() == ["flash_attn_2"]


@pytest.mark.parametrize("names", [("flash_attn_2", "flash_attn"), ("flash_attn", "flash_attn_2")])
def test_the_two_flash_stand_ins_share_version_2(names):
    stand_in(names[0])
    first = importlib.import_module("flash_attn")
    stand_in(names[1])
    assert importlib.import_module("flash_attn") is first
    assert len(list(importlib.metadata.distributions(name="flash-attn"))) == 1
    assert importlib.util.find_spec("flash_attn_interface")
    assert enabled() == ["flash_attn"]


def test_an_unknown_name_enables_nothing():
    before = list(sys.meta_path)
    with pytest.raises(ValueError, match=r"'sage'.*'sageattention'"):
        stand_in("xformers", "sage")
    assert sys.meta_path == before


def test_what_is_missing_fails_as_a_missing_import(install):
    install({"xformers/__init__.py": "", "xformers/ops/__init__.py": ""})
    stand_in("xformers")
    with pytest.raises(ImportError, match="cross_entropy"):
        from xformers.ops import cross_entropy  # noqa: F401
    with pytest.raises(ModuleNotFoundError, match=r"xformers\.components"):
        import xformers.components  # noqa: F401


def test_it_wins_over_a_broken_original_and_leaves_it_the_other_submodules(install):
    install(
        {
            "flash_attn/__init__.py": "raise OSError('undefined symbol')\nnewer = 1",
            "flash_attn/layers/__init__.py": "",
            "flash_attn/layers/rotary.py": "from flash_attn import flash_attn_func",
            "flash_attn-2.5.0.dist-info/METADATA": "Name: flash_attn\nVersion: 2.5.0\n",
        }
    )
    assert importlib.metadata.version("flash-attn") == "2.5.0"
    stand_in("flash_attn")
    import flash_attn
    from flash_attn.layers import rotary

    assert importlib.metadata.version("flash-attn") == "2.8.4+anyattn"
    assert rotary.flash_attn_func.__module__.startswith("anyattn.")
    # A name that the original's source lacks does not run it.
    with pytest.raises(AttributeError, match=r"has no 'absent'$"):
        _ = flash_attn.absent
    with pytest.raises(AttributeError, match="undefined symbol"):
        _ = flash_attn.newer


SPARES = (
    "flash_attn.layers.rotary:apply_rotary_emb",
    "flash_attn.ops.triton.rotary:apply_rotary",
    "flash_attn.bert_padding:rearrange",
    "flash_attn.flash_attn_interface:flash_attn_gpu",
    "flash_attn_2_cuda:fwd",
    "xformers._cpp_lib:_register_extensions",
    "xformers.ops.fmha:Inputs",
)


@pytest.mark.parametrize("original", ["absent", "working", "broken"])
@pytest.mark.parametrize("spare", SPARES)
def test_a_spare_serves_unless_the_original_can(install, spare, original):
    module, name = spare.split(":")
    if original != "absent":
        parts = module.split(".")
        files = {"/".join([*parts[:depth], "__init__.py"]): "" for depth in range(1, len(parts))}
        failure = "raise OSError('undefined symbol')" if original == "broken" else ""
        install({**files, "/".join(parts) + ".py": f"{name} = 'theirs'\n{failure}"})
    stand_in("flash_attn_2", "xformers")
    found = getattr(importlib.import_module(module), name)
    if original == "working":
        assert found == "theirs"
    else:
        assert inspect.getmodule(found).__name__.startswith("anyattn.")


def test_the_probes_pass_and_their_kernels_raise():
    stand_in("flash_attn_2", "xformers")
    import flash_attn_2_cuda
    from flash_attn.flash_attn_interface import flash_attn_gpu
    from xformers import _cpp_lib, ops

    _cpp_lib._register_extensions()
    query = torch.zeros(1, 4, 8)
    inputs = ops.fmha.Inputs(query=query, key=query, value=query, attn_bias=None)
    assert ops.MemoryEfficientAttentionFlashAttentionOp[0].supports(inputs)
    for name in ("fwd", "varlen_fwd", "bwd", "varlen_bwd", "fwd_kvcache"):
        for extension in (flash_attn_2_cuda, flash_attn_gpu):
            with pytest.raises(NotImplementedError, match=rf"flash_attn_2_cuda\.{name} .* call flash_attn\."):
                getattr(extension, name)(query)
    with pytest.raises(ModuleNotFoundError, match="cross_entropy"):
        import flash_attn.ops.triton.cross_entropy  # noqa: F401


def test_an_installed_xformers_is_not_promised_flash_kernels(install):
    install({"xformers/__init__.py": "from flash_attn.flash_attn_interface import flash_attn_gpu"})
    stand_in("flash_attn_2")
    with pytest.raises(ImportError, match="flash_attn_gpu"):
        import xformers  # noqa: F401


def test_other_names_come_from_a_working_original(install):
    install(
        {
            "xformers/__init__.py": "",
            "xformers/ops/__init__.py": "from .tiled import tiled\nfrom .unbind import unbind\nSwiGLU = None",
            "xformers/ops/tiled.py": "tiled = 'theirs'",
            "xformers/ops/unbind.py": "unbind = 'theirs'",
        }
    )
    stand_in("xformers")
    from xformers import ops

    assert [ops.tiled, ops.tiled] == ["theirs"] * 2
    assert ops.unbind.__module__ == ops.SwiGLU.__module__ == "anyattn.hosts.stand_ins.xformers_layers"


def test_fastvideos_other_kernels_come_from_the_original(install):
    install(
        {
            "fastvideo_kernel/__init__.py": "from fastvideo_kernel.ops import video_sparse_attn\n"
            "from fastvideo_kernel.block_sparse_attn import block_sparse_attn\n"
            "from fastvideo_kernel.vmoba import moba_attn_varlen",
            "fastvideo_kernel/ops.py": "import absent",
            "fastvideo_kernel/block_sparse_attn.py": "import absent",
            "fastvideo_kernel/vmoba.py": "moba_attn_varlen = 'theirs'",
            # That folder has no `__init__.py`.
            "fastvideo_kernel/triton_kernels/sla_triton.py": "_attention = 'theirs'",
            "fastvideo_kernel/triton_kernels/index.py": "map_to_index = invert_indices = 'theirs'",
        }
    )
    stand_in("fastvideo_kernel")
    from fastvideo_kernel import block_sparse_attn, moba_attn_varlen, video_sparse_attn
    from fastvideo_kernel.triton_kernels.index import invert_indices, map_to_index
    from fastvideo_kernel.triton_kernels.sla_triton import _attention

    assert [moba_attn_varlen, invert_indices, _attention] == ["theirs"] * 3
    assert all(each.__module__.startswith("anyattn.") for each in (block_sparse_attn, video_sparse_attn, map_to_index))


WORKER = """
import importlib.metadata, multiprocessing

VERSION = importlib.metadata.version("fastvideo-kernel")

def work(*methods):
    print(VERSION, flush=True)
    if methods:
        child = multiprocessing.get_context(methods[0]).Process(target=work, args=methods[1:])
        child.start()
        child.join()
"""


def test_spawned_workers_and_theirs_have_it_before_they_import_their_target(tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    done = watch.fresh_python(
        f"import anyattn, sys; sys.path.append({str(tmp_path)!r})\n"
        "anyattn.stand_in('fastvideo_kernel')\n"
        "import worker; worker.work('spawn', 'spawn')"
    )
    assert (done.stdout, done.stderr) == ("0.3.2+anyattn\n" * 3, "")


def test_it_warns_when_the_original_came_first_and_serves_later_imports(install):
    install({"sageattention/__init__.py": "sageattn = None\nextra = object()"})
    original = importlib.import_module("sageattention")
    with pytest.warns(RuntimeWarning, match="after the import of sageattention"):
        stand_in("sageattention")
    from sageattention import extra, sageattn

    assert callable(sageattn)
    assert extra is original.extra


def test_it_warns_when_a_host_came_first(monkeypatch):
    monkeypatch.setitem(sys.modules, "diffusers", ModuleType("diffusers"))
    with pytest.warns(RuntimeWarning, match="after the import of diffusers"):
        stand_in("xformers")


@pytest.mark.parametrize(
    ("major", "rocm", "original", "warns"),
    [(10, None, True, 1), (10, None, False, 0), (9, None, True, 0), (12, None, True, 0), (10, "6.4", True, 0)],
)
def test_it_warns_once_where_the_original_may_be_faster(install, monkeypatch, recwarn, major, rocm, original, warns):
    install({"flash_attn_3/__init__.py": "", "flash_attn_interface.py": ""} if original else {})
    waiting = []
    monkeypatch.setattr(_compat, "when_cuda_starts", waiting.append)
    faster_original.warn_on_its_gpus.cache_clear()
    stand_in("flash_attn")
    for package in ("flash_attn", "flash_attn_3", "flash_attn_interface"):
        importlib.import_module(package)

    gpu = SimpleNamespace(name="B200", major=major, minor=0, multi_processor_count=148)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setattr(torch.version, "hip", rocm)
    for function in waiting:
        function()
    said = "the installed flash-attn-3, whose kernels may be faster on B200"
    assert sum(said in str(each.message) for each in recwarn) == warns


@pytest.mark.gpu
def test_the_warning_waits_for_cuda_and_does_not_start_it(tmp_path):
    (tmp_path / "sageattention.py").touch()
    done = watch.fresh_python(
        f"import anyattn, sys, torch; sys.path.append({str(tmp_path)!r})\n"
        "from anyattn._spec.archs import Card; Card.has = {'tcgen05'}\n"
        "anyattn.stand_in('sageattention'); import sageattention\n"
        "assert not torch.cuda.is_initialized(); torch.cuda.init()"
    )
    assert (done.returncode, done.stderr.count("the installed sageattention")) == (0, 1), done.stderr


def test_torch_can_still_put_a_call_off_until_cuda_starts():
    assert _compat.when_cuda_starts is torch.cuda._lazy_call


def test_xformers_describes_itself(capsys):
    stand_in("xformers")
    import xformers
    from xformers.ops import AttentionOp, MemoryEfficientAttentionCutlassOp, fmha  # noqa: F401

    assert xformers._has_cpp_library is True
    assert xformers.version.__version__ == xformers.__version__
    assert (fmha.flash.FwOp, fmha.cutlass.BwOp) == MemoryEfficientAttentionCutlassOp
    runpy.run_module("xformers.info", run_name="__main__")
    head, *lines = capsys.readouterr().out.splitlines()
    assert head == f"xFormers {xformers.__version__}"
    assert {"pytorch.version", "pytorch.cuda", "is_triton_available"} < {line.partition(":")[0] for line in lines}


def test_the_example_runs(capsys):
    runpy.run_path(str(PROJECT / "examples/stand_ins.py"), run_name="__main__")
    errors = dict(line.split(": relative error ") for line in capsys.readouterr().out.splitlines())
    assert len(errors) == 3
    assert all(float(error) < 0.05 for error in errors.values())


SAGE_CUDA = "q, k, v, tensor_layout='HND', is_causal=False, qk_quant_gran='per_thread', sm_scale=None, pv_accum_dtype="
SAGE_END = "return_lse=False, **kwargs"
OFFSETS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
XFORMERS = "query, key, value, attn_bias=None, p=0.0, scale=None, *, op=None"
FLASH2 = (
    "dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, "
    "deterministic=False, return_attn_probs=False"
)
FLASH3 = (
    "softmax_scale=None, causal=False, qv=None, q_descale=None, k_descale=None, v_descale=None, window_size=(-1, -1), "
    "attention_chunk=0, softcap=0.0, num_splits=1, pack_gqa=None, deterministic=False, sm_margin=0, "
    "return_attn_probs=False"
)
LISTS = "q, k, v, q2k_idx, q2k_num, variable_block_sizes"
MAP = "q, k, v, block_map, variable_block_sizes"
VSA = "q, k, v, variable_block_sizes, q_variable_block_sizes, topk, block_size=64, compress_attn_weight=None"
FASTVIDEO = {
    **{f"{module}:block_sparse_attn": MAP for module in ("", ".block_sparse_attn")},
    **{f"{module}:block_sparse_attn_from_indices": LISTS for module in ("", ".block_sparse_attn")},
    **{f"{module}:video_sparse_attn{end}": VSA for module in ("", ".ops") for end in ("", "_bshd")},
    **{
        f"{module}:sliding_tile_attention": "q, k, v, window_size, text_length, has_text=True, seq_shape='30x48x80'"
        for module in ("", ".ops")
    },
    **{
        f"{module}:build_vsa_metadata": "dit_seq_shape, tile_size=(4, 4, 4), device='cuda'"
        for module in ("", ".vsa_utils")
    },
    **{
        f".block_sparse_attn_256:block_sparse_attn_{size}{end}": f"q, k, v, logical_block_map_{size}, "
        f"logical_variable_block_sizes_{size}"
        for size in (128, 256)
        for end in ("", "_bshd")
    },
    **{
        f".block_sparse_attn_{card}:is_supported": "q, variable_block_sizes"
        for card in ("sm100a", "ptx_blackwell", "sm121")
    },
    ".block_sparse_attn:block_sparse_attn_ptx_blackwell_op": LISTS,
    ".block_sparse_attn:_ptx_blackwell_backward_is_supported": "q, variable_block_sizes",
    ".block_sparse_attn_sm100a:block_sparse_attn_sm100a": f"{LISTS}, need_lse=True",
    ".block_sparse_attn_ptx_blackwell:block_sparse_attn_ptx_blackwell": f"{LISTS}, need_lse=True",
    ".block_sparse_attn_ptx_blackwell:block_sparse_attn_ptx_blackwell_from_mask": MAP,
    ".block_sparse_attn_sm121:block_sparse_attn_sm121": LISTS,
    ".block_sparse_attn_sm121:within_launch_limits": "q, num_blocks",
    ".triton_kernels.attn_qat_train:attention": "q, k, v, causal, sm_scale, use_qat_qkv_backward=True, smooth_k=True, "
    "warp_specialize=True, IS_QAT=True, two_level_quant_P=True, fake_quant_P=True, use_high_prec_o=False, "
    "smooth_q=False, use_global_sf_P=True, use_global_sf_QKV=True",
    ".triton_kernels.index:map_to_index": "block_map",
    ".triton_kernels.vsa_tile_layout:tile_to_bhsd": "x, source_index, out, sequence, padded_sequence, heads, head_dim",
}
SPARGE = "q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, smooth_k=True"
SPARGE_END = (
    "pvthreshd=50, attention_sink=False, tensor_layout='HND', output_dtype=torch.float16, return_sparsity=False"
)
PACKED_HEADS = "q, k, v, cu_seqlens_q, cu_seqlens_k, head_mask_type, streaming_info"
SIGNATURES = {
    **{
        f"spas_sage_attn:spas_sage{version}_attn_meansim{form}_cuda": f"{SPARGE}, {own}, {SPARGE_END}"
        for version in ("", "2")
        for form, own in (
            ("", "simthreshd1=0.6, cdfthreshd=0.98"),
            ("_topk", "simthreshd1=-0.1, cdfthreshd=None, topk=0.5"),
        )
    },
    "spas_sage_attn.core:block_sparse_sage2_attn_cuda": "q, k, v, mask_id=None, dropout_p=0.0, scale=None, "
    f"smooth_k=True, {SPARGE_END}",
    "block_sparse_attn:block_sparse_attn_func": f"{PACKED_HEADS}, base_blockmask, max_seqlen_q_, max_seqlen_k_, "
    "p_dropout, deterministic=False, softmax_scale=None, is_causal=False, exact_streaming=False, "
    "return_attn_probs=False",
    "block_sparse_attn:block_streaming_attn_func": f"{PACKED_HEADS}, max_seqlen_q_, max_seqlen_k_, p_dropout, "
    "deterministic=False, softmax_scale=None, is_causal=True, return_attn_probs=False",
    "block_sparse_attn:token_streaming_attn_func": f"{PACKED_HEADS}, max_seqlen_q_, max_seqlen_k_, "
    "deterministic=False, softmax_scale=None, return_attn_probs=False",
    "flash_attn.ops.triton.rotary:apply_rotary": "x, cos, sin, seqlen_offsets=0, cu_seqlens=None, max_seqlen=None, "
    "interleaved=False, inplace=False, conjugate=False",
    "flash_attn.layers.rotary:apply_rotary_emb": "x, cos, sin, interleaved=False, inplace=False, seqlen_offsets=0, "
    "cu_seqlens=None, max_seqlen=None",
    "flash_attn.layers.rotary:apply_rotary_emb_qkv_": "qkv, cos, sin, cos_k=None, sin_k=None, interleaved=False, "
    "seqlen_offsets=0, num_heads_q=None",
    "flash_attn.layers.rotary:apply_rotary_emb_kv_": "kv, cos, sin, interleaved=False, seqlen_offsets=0",
    "flash_attn.layers.rotary:RotaryEmbedding.forward": "self, qkv, kv=None, seqlen_offset=0, max_seqlen=None, "
    "num_heads_q=None",
    **{f"fastvideo_kernel{name}": signature for name, signature in FASTVIDEO.items()},
    "attn_qat_infer:sageattn_blackwell": "q, k, v, attn_mask=None, is_causal=False, per_block_mean=True, "
    "single_level_p_quant=True, sm_scale=None, **kwargs",
    "sageattention:sageattn": "q, k, v, tensor_layout='HND', is_causal=False, sm_scale=None, return_lse=False, "
    "attn_mask=None, **kwargs",
    "sageattention:sageattn_qk_int8_pv_fp16_triton": "q, k, v, tensor_layout='HND', quantization_backend='triton', "
    f"is_causal=False, attn_mask=None, sm_scale=None, smooth_k=True, {SAGE_END}",
    "sageattention:sageattn_qk_int8_pv_fp16_cuda": f"{SAGE_CUDA}'fp32', smooth_k=True, smooth_v=False, {SAGE_END}",
    "sageattention:sageattn_qk_int8_pv_fp8_cuda": f"{SAGE_CUDA}'fp32+fp16', smooth_k=True, smooth_v=False, {SAGE_END}",
    "sageattention:sageattn_qk_int8_pv_fp8_cuda_sm90": f"{SAGE_CUDA}'fp32+fp32', smooth_k=True, {SAGE_END}",
    "sageattention:sageattn_varlen": f"q, k, v, {OFFSETS}, is_causal=False, sm_scale=None, smooth_k=True, **kwargs",
    "sageattn3:sageattn3_blackwell": "q, k, v, attn_mask=None, is_causal=False, per_block_mean=True, **kwargs",
    "xformers.ops:memory_efficient_attention": f"{XFORMERS}, output_dtype=None",
    "xformers.ops:memory_efficient_attention_forward": f"{XFORMERS}, output_dtype=None",
    "xformers.ops:memory_efficient_attention_forward_requires_grad": f"{XFORMERS}, output_dtype=None",
    "xformers.ops:memory_efficient_attention_backward": f"grad, output, lse, {XFORMERS}",
    "xformers.ops:unbind": "x, dim",
    "xformers.ops:scaled_index_add": "input, index, source, scaling=None, alpha=1.0",
    "xformers.ops:index_select_cat": "sources, indices",
    "xformers.ops:SwiGLU": "in_features, hidden_features, out_features=None, bias=True, *, _pack_weights=True",
    "xformers.ops:LowerTriangularMask.materialize": "self, shape, dtype=torch.float32, device='cpu'",
    "xformers.ops.fmha:BlockDiagonalMask.from_seqlens": "q_seqlen, kv_seqlen=None, *, device=None",
    "xformers.ops.fmha:BlockDiagonalMask.from_tensor_lists_qkv": "tensors_q, tensors_k, tensors_v=None",
    "xformers.ops.fmha.attn_bias:LocalAttentionFromBottomRightMask": "window_left, window_right",
    "xformers.ops.fmha.attn_bias:BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens": "q_seqlen, kv_padding, "
    "kv_seqlen, causal_diagonal=None, *, device=None",
    "flash_attn:flash_attn_func": f"q, k, v, {FLASH2}",
    "flash_attn:flash_attn_qkvpacked_func": f"qkv, {FLASH2}",
    "flash_attn:flash_attn_kvpacked_func": f"q, kv, {FLASH2}",
    "flash_attn:flash_attn_varlen_func": f"q, k, v, {OFFSETS}, {FLASH2}, block_table=None",
    "flash_attn:flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {FLASH2}",
    "flash_attn.flash_attn_interface:flash_attn_varlen_kvpacked_func": f"q, kv, {OFFSETS}, {FLASH2}",
    "flash_attn:flash_attn_with_kvcache": "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, "
    "cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, "
    "window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, "
    "return_softmax_lse=False",
    "flash_attn.flash_attn_interface:_wrapped_flash_attn_forward": "q, k, v, dropout_p, softmax_scale, causal, "
    "window_size_left, window_size_right, softcap, alibi_slopes, return_softmax",
    "flash_attn.bert_padding:unpad_input": "hidden_states, attention_mask, unused_mask=None",
    "flash_attn.bert_padding:pad_input": "hidden_states, indices, batch, seqlen",
    "flash_attn.bert_padding:index_first_axis": "input, indices",
    "flash_attn.bert_padding:index_put_first_axis": "values, indices, first_axis_dim",
    "flash_attn_interface:flash_attn_func": f"q, k, v, {FLASH3}",
    "flash_attn_interface:flash_attn_varlen_func": f"q, k, v, {OFFSETS}, seqused_q=None, seqused_k=None, {FLASH3}",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_signature_is_the_originals(name):
    stand_in(*NAMES)
    parameters = inspect.signature(pkgutil.resolve_name(name)).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    assert str(bare) == f"({SIGNATURES[name]})"
