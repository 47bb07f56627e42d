import pytest
from support import write

from memleak.system.native import installation
from memleak.system.native.installation import Installation, library_version


@pytest.mark.parametrize(
    ("variable", "below"), [("CUDA_HOME", "include"), ("CONDA_PREFIX", "targets/x86_64-linux/include")]
)
def test_a_toolkits_headers_are_found_where_pip_has_none(tmp_path, monkeypatch, variable, below):
    monkeypatch.setattr(installation, "_package_folders", lambda *_: [])
    monkeypatch.setenv(variable, str(tmp_path))
    write(tmp_path / below / "cuda.h", "#define CUDA_VERSION 99010")
    write(tmp_path / below / "crt/host_defines.h", "")
    write(tmp_path / below / "made_up.h", "#define UP_MAJOR 9\n#define UP_MINOR 12\n#define UP_PATCHLEVEL 1")
    assert Installation(tmp_path, "2.14.1", "", 99_000).cuda_headers() == [tmp_path / below]
    assert library_version("made_up.h", "UP") == (9, 12, 1)
    with pytest.raises(installation.BuildError, match=r"CUDA 98's headers .* CUDA_HOME"):
        Installation(tmp_path, "2.14.1", "", 98_000).cuda_headers()
