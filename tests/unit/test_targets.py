import pytest

from memleak.targets import command_of


@pytest.mark.parametrize(
    ("name", "text", "mode", "expected"),
    [
        ("train.py", "#!/bin/sh", 0o755, None),
        ("train", "import torch", 0o644, None),
        ("train", "#!/usr/bin/env python3", 0o755, None),
        ("bin/tool", "#!/opt/env/bin/python", 0o755, ["bin/tool", "x"]),
        ("job", "#!/bin/bash", 0o755, ["./job", "x"]),
        ("job", "#!/usr/bin/env bash\r\n", 0o644, ["/usr/bin/env", "bash", "./job", "x"]),
        ("job.sh", "python train.py", 0o644, ["bash", "./job.sh", "x"]),
    ],
)
def test_a_file_is_a_script_or_a_command(tmp_path, name, text, mode, expected):
    (file := tmp_path / name).parent.mkdir(exist_ok=True)
    file.write_text(text)
    file.chmod(mode)
    assert command_of([name, "x"], tmp_path) == expected


def test_a_folder_does_not_hide_the_command_of_its_name(tmp_path):
    (tmp_path / "env").mkdir()
    assert command_of(["env", "x"], tmp_path) == ["env", "x"]
