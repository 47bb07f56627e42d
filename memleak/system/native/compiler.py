"""Runs the C++ compiler and its tools."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

BUILD_SECONDS = 600


class BuildError(Exception):
    """A native library cannot be had here. The message says why."""


class MissingTool(BuildError):
    """The compiler or one of its tools cannot be run."""


def find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    raise MissingTool("no C++ compiler was found")


def run_tool(command: Sequence[str | Path], name: str) -> str:
    """Return what a command prints, or raise with its first error."""
    env = os.environ | {"LC_ALL": "C"}
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=BUILD_SECONDS, env=env)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise MissingTool(f"{name} did not run: {error}") from None
    if done.returncode != 0:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        raise BuildError(f"{name} failed: {errors[0] if errors else done.returncode}")
    return done.stdout


def compile_library(output: Path, *arguments: str | Path) -> None:
    """Build a shared library from the sources and flags given."""
    command = [*find_compiler(), "-shared", "-fPIC", *arguments, "-o", output]
    try:
        run_tool([*command, "-std=c++20"], "the compiler")
    except BuildError as error:
        if "c++20" not in str(error):  # older compilers can still build against older torch
            raise
        run_tool([*command, "-std=c++17"], "the compiler")
