"""These tests run lknn as installed from its wheel, outside the checkout: `make test-installed`."""

import os
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def environment_with(requirement, folder):
    """A virtual environment with its own lknn. The dependencies are borrowed from this one."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    python = folder / "bin" / "python"
    (packages,) = folder.glob("lib/python*/site-packages")
    install = "install", "--quiet", "--no-deps", requirement
    subprocess.run([sys.executable, "-m", "pip", "--python", python, *install], check=True)
    # A folder named here has its own .pth files ignored, so the editable lknn stays out.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    for tool in ("dask", "prefect"):
        script = (Path(sys.executable).parent / tool).read_text().partition("\n")[2]
        (folder / "bin" / tool).write_text(f"#!{python}\n{script}")
        (folder / "bin" / tool).chmod(0o755)
    own = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    own["PATH"] = f"{folder / 'bin'}:{own['PATH']}"
    where = [python, "-c", "import lknn; print(lknn.__file__)"]
    assert subprocess.check_output(where, cwd=folder, env=own, text=True).startswith(str(packages))
    return own


@pytest.fixture(scope="session")
def installed(tmp_path_factory, prefect_home, own_secrets):
    """The environment variables under which commands are the wheel's."""
    folder = tmp_path_factory.mktemp("wheel")
    unwanted = shutil.ignore_patterns("__pycache__")
    shutil.copytree(ROOT / "lknn", folder / "source" / "lknn", ignore=unwanted)
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder / "source")
    build = "wheel", "--quiet", "--no-deps", "--wheel-dir", folder, folder / "source"
    subprocess.run([sys.executable, "-m", "pip", *build], check=True)
    (wheel,) = folder.glob("lknn-*.whl")
    return environment_with(wheel, folder / "venv") | {"PREFECT_HOME": prefect_home}
