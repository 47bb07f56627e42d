"""memleak's calls into torch.cuda fit the installed torch, also where it is a CPU build."""

import ast
import inspect
import re

import torch
from support import ROOT


def test_every_torch_cuda_call_fits_the_installed_torch():
    calls = 0
    for path in (ROOT / "memleak").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Call) and re.fullmatch(
                r"torch\.cuda\.[.\w]+", name := ast.unparse(node.func)
            ):
                function = eval(name)
                if name.endswith("_record_memory_history"):  # it hands its arguments on
                    function = torch.cuda.memory._record_memory_history_impl
                if not inspect.isbuiltin(function):  # those have no signature
                    named = {keyword.arg: keyword.value for keyword in node.keywords if keyword.arg}
                    inspect.signature(function).bind(*node.args, **named)
                calls += 1
    assert calls >= 20
