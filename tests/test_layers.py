"""Each folder uses only those below it, and all assembly lies in `_kernels/ptx`."""

import ast
import re
from importlib.util import resolve_name
from pathlib import Path

import pytest

import anyattn

PACKAGE = Path(anyattn.__file__).parent
KERNELS = PACKAGE / "_kernels"

# From the bottom up. `public` is the package's own `__init__.py`, which gives the names of `_core` to those above it.
LAYERS = (
    ["_compat"],
    ["_mods"],
    ["_spec"],
    ["_jit"],
    ["_kernels"],
    ["_routes"],
    ["_core"],
    ["sparse", "distributed"],
    ["public"],
    ["hosts"],
    ["cli"],
    ["__main__"],
)
HEIGHT = {name: height for height, names in enumerate(LAYERS) for name in names}
ASSEMBLY = re.compile(r"\b(?:asm|__asm|__asm__)\b")


def layer_of(module):
    name = [*module.split("."), ""][1]
    return name if name in HEIGHT else "public"


def imports_in(source, package):
    """Every name that is imported, in full, also inside functions."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def forbidden_imports(path, source):
    """`path` starts with `anyattn`."""
    own = layer_of(".".join(path.with_suffix("").parts))
    ours = [name for name in imports_in(source, ".".join(path.parent.parts)) if name.split(".")[0] == "anyattn"]
    if path == Path("anyattn/__init__.py"):
        # It exports `compare`, `patch` and `stand_in`, which it loads at their first use.
        ours = [name for name in ours if layer_of(name) != "hosts"]
    return [name for name in ours if layer_of(name) != own and HEIGHT[layer_of(name)] >= HEIGHT[own]]


def python_files():
    return {path.relative_to(PACKAGE.parent): path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")}


def kernel_files():
    """Without their comments."""
    paths = [path for path in KERNELS.rglob("*") if path.suffix in (".cu", ".cuh")]
    comment = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
    return {path.relative_to(KERNELS).as_posix(): comment.sub("", path.read_text(encoding="utf-8")) for path in paths}


def test_everything_in_the_package_has_a_layer():
    assert {Path(path.parts[1]).stem for path in python_files()} - set(HEIGHT) == {"__init__"}


def test_each_folder_imports_only_those_below_it():
    found = {str(path): names for path, text in python_files().items() if (names := forbidden_imports(path, text))}
    assert found == {}


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("_jit/cache.py", "from anyattn._core.api import attention"),
        ("_jit/cache.py", "def late():\n  import anyattn._routes"),
        ("_routes/fallback/dense_chunks.py", "from ... import _core"),
        ("_core/api.py", "from anyattn import settings"),
        ("sparse/__init__.py", "from .. import distributed"),
        ("__init__.py", "from . import cli"),
    ],
)
def test_a_planted_import_is_caught(path, source):
    assert forbidden_imports(Path("anyattn", path), source)


def test_only_the_commands_import_rich():
    users = {
        path.parts[1]
        for path, text in python_files().items()
        if any(name.split(".")[0] == "rich" for name in imports_in(text, ".".join(path.parent.parts)))
    }
    assert users == {"cli"}


def test_only_the_table_of_gpus_compares_a_capability():
    def compares(text):
        tests = [node for node in ast.walk(ast.parse(text)) if isinstance(node, (ast.Compare, ast.Match))]
        return any(re.search(r"capability|\.major\b|\.minor\b", ast.unparse(node)) for node in tests)

    assert [path.name for path, text in python_files().items() if compares(text)] == ["archs.py"]


def test_all_assembly_lies_in_ptx():
    assert {Path(name).parent.name for name, text in kernel_files().items() if ASSEMBLY.search(text)} == {"ptx"}
    # Python writes each kernel's `config.cuh`, and must not slip any in there.
    assert [str(path) for path, text in python_files().items() if ASSEMBLY.search(text)] == []


def test_kernels_include_only_their_own_headers_and_only_downwards():
    """The toolkit's headers are not on a user's machine, and the emulator replaces `ptx` as a whole."""
    files = kernel_files()
    includes = {(name, header) for name, text in files.items() for header in re.findall(r"#\s*include\s*(\S+)", text)}
    assert includes
    known = {f"<{name}>" for name in (*files, "config.cuh") if name.endswith(".cuh")}
    assert [(name, header) for name, header in includes if header not in known] == []
    assert [
        (name, header)
        for name, header in includes
        if name.startswith("ptx/") and not header.startswith(("<ptx/", "<types"))
    ] == []
