"""memleak installed outside the checkout."""

import shutil
import sys
import zipfile
from importlib.metadata import distributions

import pytest
from support import ROOT, needs_emulator, run, write


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    for name in ("memleak", "scenarios", "_memleak_hook"):
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    for command in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
        assert run(["git", *command.split()], cwd=folder).code == 0
    return folder


def run_installed(repository, tmp_path, origin, *flags):
    """Install it beside this environment's torch, and run a built-in with nothing compiled yet."""
    pip, source = [sys.executable, "-m", "pip"], f"git+{repository.as_uri()}"
    if origin == "wheel":
        assert run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, repository]).code == 0
        (source,) = tmp_path.glob("*.whl")
        files = [p for p in (ROOT / "memleak").rglob("*") if p.is_file() and "__pycache__" not in p.parts]
        assert {str(path.relative_to(ROOT)) for path in files} <= set(zipfile.ZipFile(source).namelist())
    site = tmp_path / "site-packages"
    installed = run([*pip, "install", "--no-deps", "--no-build-isolation", "--target", site, source])
    assert installed.code == 0, installed.err
    (package,) = distributions(path=[str(site)], name="memleak")
    assert not [one for one in package.requires if one.startswith("pytest") and "extra ==" not in one]
    assert (site / "_memleak_hook").is_dir()
    write(site / "pytest.py", "raise ImportError('Only the plugin may need pytest.')")
    environment = {"PYTHONPATH": str(site), "MEMLEAK_CACHE_DIR": str(tmp_path / "cache")}
    command = [site / "bin" / "memleak", "run", "lora-transposed-linear", *flags, "--json", "-"]
    done = run(command, tmp_path, environment, timeout=900)
    assert done.code == 0, done.err
    assert done.results[0]["findings"][0]["sites"][0]["file"] == "site-packages/memleak/kernels/zero3.py"
    return done.results


ORIGINS = ["wheel", pytest.param("git", marks=pytest.mark.slow)]


@pytest.mark.parametrize("origin", ORIGINS)
def test_an_installed_copy_runs_a_built_in(repository, tmp_path, origin):
    assert run_installed(repository, tmp_path, origin, "--device", "cpu")[0]["probe"] == "counting-allocator"


@needs_emulator
@pytest.mark.slow
@pytest.mark.parametrize("origin", ORIGINS)
def test_an_installed_copy_builds_the_emulator(repository, tmp_path, origin):
    results = run_installed(repository, tmp_path, origin, "--gpu", "h100")
    assert {(one["emulated"], one["gpu"], one["probe"]) for one in results} == {(True, "h100", "cuda")}
