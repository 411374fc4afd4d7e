"""The wheel, built from the source archive as an installer would build it."""

import email
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import anyattn

pytest.importorskip("build")
pytest.importorskip("setuptools", minversion="77")
pytestmark = pytest.mark.slow

PROJECT = Path(__file__).parents[1]
DIST_INFO = f"anyattn-{anyattn.__version__}.dist-info"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A copy, so that the build leaves nothing in the checkout and takes nothing from earlier builds."""
    copy = tmp_path_factory.mktemp("project")
    shutil.copytree(PROJECT / "src", copy / "src", ignore=shutil.ignore_patterns("__pycache__", "*.egg-info", ".*"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(PROJECT / name, copy)
    return copy


@pytest.fixture(scope="module")
def wheel(project):
    done = subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation"], cwd=project, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    (path,) = project.glob("dist/*.whl")
    with zipfile.ZipFile(path) as archive:
        yield archive


def test_one_wheel_serves_every_system(wheel):
    assert Path(wheel.filename).name == f"anyattn-{anyattn.__version__}-py3-none-any.whl"
    assert email.message_from_bytes(wheel.read(f"{DIST_INFO}/WHEEL"))["Root-Is-Purelib"] == "true"


def test_it_holds_the_whole_package_and_nothing_else(wheel, project):
    files = {name for name in wheel.namelist() if not name.startswith(DIST_INFO)}
    sources = [path for path in project.glob("src/*anyattn*/**/*") if path.is_file()]
    sources = [path for path in sources if path.parent.suffix != ".egg-info"]
    assert {Path(name).parts[0] for name in files} == {"anyattn", "_anyattn_site"}
    assert files == {path.relative_to(project / "src").as_posix() for path in sources}
    assert {"anyattn/py.typed", "anyattn/_kernels/forward_mma.cu", "anyattn/_kernels/ptx/ptx.cuh"} <= files
    assert {Path(name).suffix for name in files} == {".py", ".cu", ".cuh", ".js", ".md", ".typed"}


def test_the_metadata(wheel):
    metadata = email.message_from_string(wheel.read(f"{DIST_INFO}/METADATA").decode())
    assert (metadata["Name"], metadata["Requires-Python"]) == ("anyattn", ">=3.10")
    assert [need for need in metadata.get_all("Requires-Dist") if "extra ==" not in need] == ["torch>=2.7", "rich"]
    assert metadata["License-Expression"] == "Apache-2.0"
    assert b"Apache License" in wheel.read(f"{DIST_INFO}/licenses/LICENSE")
    assert metadata.get_payload().startswith("# anyattn")
