"""The undo log by itself, around programs that need no torch."""

import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from unittest import mock

import pytest
from support import ROOT, WORKLOADS, files_in, write

from memleak.undo.log import UndoLog
from memleak.undo.recovery import recover

LARGE = b"weights " * 300_000
NO_LINKS = [sys.executable, ROOT / "tests/helpers/no_hard_links.py"]
PRELUDE = "import os, shutil, sys\nfrom pathlib import Path\n"


def fill(folder, has_links=True):
    (folder / "old/deep").mkdir(parents=True)
    for name in ("a.pt", "log.txt", "old/b.pt"):
        (folder / name).write_text(f"real {name}\n")
    for name in ("large.pt", "old/deep/large.pt"):
        (folder / name).write_bytes(LARGE)
    (folder / "link.pt").symlink_to("a.pt")
    (os.link if has_links else shutil.copy)(folder / "old/b.pt", folder / "twin.pt")
    for path in folder.rglob("*"):
        os.utime(path, (1e9, 1e9))
    return folder


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(fill(tmp_path / "project"))
    with mock.patch.dict(os.environ):
        yield tmp_path / "project"


def program(code, prefix=(), **options):
    return subprocess.Popen([*prefix, sys.executable, "-S", "-c", PRELUDE + textwrap.dedent(code)], **options)


def undone_after(code, prefix=(), always=True):
    with UndoLog(always=always) as undo:
        assert program(code, prefix).wait() == 0
        return undo.settle()


def set_aside(project, undone):
    folder = project / undone.set_aside / "run-1"
    return {name: state[0] for name, state in files_in(folder).items() if type(state) is tuple}


@pytest.mark.parametrize("prefix", [(), NO_LINKS], ids=["links", "no links"])
@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 100), marks=pytest.mark.slow)], ids=len)
def test_any_changes_are_taken_back_and_look_to_the_program_as_without_the_log(
    tmp_path, monkeypatch, prefix, seeds
):
    def contents(folder):
        return {
            name: state[:2] if type(state) is tuple else state for name, state in files_in(folder).items()
        }

    for seed in seeds:
        bare, project = (fill(tmp_path / name, seed % 2 and not prefix) for name in ("bare", "project"))
        for path in tmp_path.rglob("large.pt") if seed % 2 else ():  # odd seeds make hard links
            os.truncate(path, 1000)
        command = [*prefix, sys.executable, "-S", WORKLOADS / "changes_files.py", str(seed)]
        subprocess.run(command, cwd=bare, check=True)
        monkeypatch.chdir(project)
        before = files_in(project)
        with mock.patch.dict(os.environ), UndoLog(always=True) as undo:
            subprocess.run(command, check=True)
            seen, undone = contents(project), undo.settle()
        named = [{k: v for k, v in one.items() if "tmp" not in k} for one in (seen, contents(bare))]
        assert named[0] == named[1], seed
        after = files_in(project)
        assert ({name: after.get(name) for name in before}, undone.notes) == (before, []), seed
        assert not [
            name for name in after.keys() - before.keys() if name.endswith(".pt") and Path(name).is_file()
        ], seed
        monkeypatch.chdir(tmp_path)
        for folder in (bare, project):
            shutil.rmtree(folder)


def test_what_was_written_is_set_aside_and_new_logs_stay(project):
    before = files_in(project)
    undone = undone_after("""
        Path("a.pt").write_text("zeros")
        assert Path("a.pt").read_text() == "zeros"
        open("log.txt", "a").write("step 1")
        os.makedirs("out/checkpoint-3")
        Path("out/checkpoint-3/model.safetensors").write_text("zeros")
        Path("out/checkpoint-3/config.json").write_text("{}")
        os.symlink("out/checkpoint-3", "latest")
        os.mkdir("plots")
        Path("plots/loss.csv").write_text("1")
        shutil.rmtree("old")
    """)
    after = files_in(project)
    assert after.keys() - before.keys() == {"plots", "plots/loss.csv"} and after | before == after
    assert (project / "old").stat().st_mtime == (project / "old/deep").stat().st_mtime == 1e9
    assert set_aside(project, undone) == {
        "a.pt": b"zeros",
        "log.txt": b"step 1",
        "out/checkpoint-3/model.safetensors": b"zeros",
        "out/checkpoint-3/config.json": b"{}",
    }


def test_an_exact_run_stands_and_leaves_nothing_of_memleaks(project):
    undone = undone_after('Path("large.pt").write_text("new"); os.remove("a.pt")', always=False)
    assert (undone.set_aside, (project / "large.pt").read_text()) == (None, "new")
    assert sorted(os.listdir()) == ["large.pt", "link.pt", "log.txt", "old", "twin.pt"]


@pytest.mark.parametrize("prefix", [(), NO_LINKS], ids=["links", "no links"])
@pytest.mark.parametrize(
    "change",
    [
        'open("large.pt", "w")',
        'os.remove("large.pt")',
        'os.replace("a.pt", "large.pt")',
        'open("large.pt", "a")',
    ],
)
def test_a_large_file_is_never_copied(project, change, prefix):
    inode = (project / "large.pt").stat().st_ino
    with UndoLog(always=True) as undo:
        assert program(change, prefix).wait() == 0
        assert {one.stat().st_ino for one in project.rglob("*") if one.lstat().st_size == len(LARGE)} == {
            inode,
            (project / "old/deep/large.pt").stat().st_ino,
        }
        undo.settle()
    assert ((project / "large.pt").stat().st_ino, (project / "large.pt").read_bytes()) == (inode, LARGE)


def test_the_programs_own_earlier_saves_take_no_room(project):
    with UndoLog(always=True) as undo:
        code = 'for n in range(20): Path("t").write_bytes(bytes(2**21)); os.replace("t", "large.pt")'
        assert program(code).wait() == 0
        assert len(list(undo.path.glob("originals/*"))) == 1
        undo.settle()


def test_safetensors_renames_without_libc_and_is_undone_too(project):
    before = files_in(project)
    save = "from safetensors.numpy import save_file; import numpy; save_file({'w': numpy.zeros(3)}, %r)"
    with UndoLog(always=True) as undo:
        for name in ("large.pt", "new.safetensors", "large.pt"):
            subprocess.run([sys.executable, "-c", save % name], check=True)
        undone = undo.settle()
    assert files_in(project) == before and set_aside(project, undone).keys() == {
        "large.pt",
        "new.safetensors",
    }


def test_files_on_another_disk_are_protected(project):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as name:
        disk = fill(Path(name, "disk"))
        before, inode = files_in(disk), (disk / "large.pt").stat().st_ino
        undone = undone_after(
            f'os.chdir({str(disk)!r}); Path("large.pt").write_text("zeros"); shutil.rmtree("old")'
        )
        assert (files_in(disk), (disk / "large.pt").stat().st_ino) == (before, inode)
    assert set_aside(project, undone) == {f"outside{disk}/large.pt": b"zeros"}
    assert not list(Path("/dev/shm").glob(f"{undone.set_aside}*"))


@pytest.mark.parametrize("name", ["new.pt", "large.pt", "a.pt"])
def test_what_is_set_aside_keeps_its_holes(project, name):
    hole = 32 * 1024**2
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        disk = fill(Path(folder, "disk"))
        before = files_in(disk)
        undone = undone_after(f"""
            with open(path := {str(disk / name)!r}, "wb", buffering=0) as file:
                for part in (b"head", b"middle" * 300_000):
                    file.write(part)
                    file.truncate(file.seek({hole}, os.SEEK_END))
            os.chmod(path, 0o640)
            os.utime(path, (2e9, 2e9))
        """)
        assert files_in(disk) == before
    aside = project / undone.set_aside / f"run-1/outside{disk}" / name
    assert aside.read_bytes() == b"head" + bytes(hole) + b"middle" * 300_000 + bytes(hole)
    assert aside.stat().st_blocks * 512 < hole / 4
    if name != "a.pt":  # which is changed in place, while the others are moved
        assert (aside.stat().st_mode & 0o777, aside.stat().st_mtime) == (0o640, 2e9)


def test_caches_are_left_alone_but_not_all_of_the_cache_folder(project, tmp_path):
    os.environ["HOME"] = str(tmp_path)
    cached = [
        ".cache/huggingface/hub/m.pt",
        ".triton/k.pt",
        "data/models--a--b/blobs/m.pt",
        "triton-kernels/k.pt",
        "hf/hub/m.pt",
    ]
    trained = [".cache/mine/m.pt", "hf/runs/m.pt", "scratch/m.pt", "out/models--tuned/m.pt"]
    for name in cached + trained:
        (tmp_path / name).parent.mkdir(parents=True)
    undone_after(f"""
        os.environ["HF_HOME"] = os.path.expanduser("~/hf")
        os.environ["HF_HUB_CACHE"] = os.path.expanduser("~/scratch")
        os.environ["TRITON_CACHE_DIR"] = os.path.expanduser("~/triton-kernels")
        for name in {cached + trained}:
            Path.home().joinpath(name).write_text("weights")
    """)
    assert [name for name in cached + trained if (tmp_path / name).exists()] == cached


def test_what_another_process_wrote_meanwhile_is_never_touched(project):
    code = """
        for name in ("a.pt", "large.pt", "new.pt"):
            Path(name).write_text("zeros")
        os.remove("twin.pt")
        os.mkdir("out")
        Path("out/zeros.pt").write_text("zeros")
        log = open("log.txt", "a", buffering=1)
        log.write("ours\\n")
        print(flush=True)
        input()
        log.write("ours\\n")
        Path("old/b.pt").write_text("zeros")
    """
    theirs = ["a.pt", "large.pt", "new.pt", "twin.pt", "out/theirs.pt", "theirs.pt", "old/b.pt"]
    with UndoLog(always=True) as undo, program(code, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        for name in theirs:
            (project / name).write_text("another job's")
        with (project / "log.txt").open("a") as log:
            log.write("theirs\n")
        job.communicate(b"\n")
        undone = undo.settle()
    assert {(project / name).read_text() for name in theirs} == {"another job's"}
    assert "theirs" in (project / "log.txt").read_text() and not (project / "out/zeros.pt").exists()
    assert set_aside(project, undone)["originals/large.pt"] == LARGE
    assert set_aside(project, undone)["originals/a.pt"] == b"real a.pt\n"
    assert "another process wrote to it too" in undone.notes[0]


def test_a_database_that_another_program_has_open_is_left_alone(project):
    server = subprocess.run(
        ["sh", "-c", "sleep 60 3<>a.pt >&- 2>&- & echo $!"], capture_output=True, text=True
    )
    try:
        undone = undone_after('open("a.pt", "r+").write("rows")')
    finally:
        os.kill(int(server.stdout), 9)
    assert (project / "a.pt").read_text() == "rows a.pt\n"
    assert set_aside(project, undone) == {"originals/a.pt": b"real a.pt\n"}


def rows_in(path):
    with contextlib.closing(sqlite3.connect(path)) as database:
        return [name for (name,) in database.execute("select * from trials")]


@pytest.mark.parametrize(
    ("mode", "ours", "theirs", "rows"),
    [
        ("delete", "insert into trials values ('zeros')", False, []),
        ("wal", "insert into trials values ('zeros')", False, []),
        ("delete", "select * from trials", True, ["theirs"]),
        ("delete", "insert into trials values ('zeros')", True, ["zeros", "theirs"]),
    ],
)
def test_a_database_is_put_back_unless_that_would_cost_another_programs_rows(
    project, mode, ours, theirs, rows
):
    def execute(script):
        with contextlib.closing(sqlite3.connect("study.db")) as database:
            database.executescript(script)

    execute(f"pragma journal_mode={mode}; create table trials (name)")
    code = f"""
        import sqlite3
        (database := sqlite3.connect("study.db")).executescript({ours!r})
        print(flush=True)
        input()
    """
    with UndoLog(always=True) as undo, program(code, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        execute("insert into trials values ('theirs')" if theirs else "")
        job.kill()
        job.wait()
        undone = undo.settle()
    assert (rows_in("study.db"), len(undone.notes)) == (rows, len(rows) == 2)


def test_a_log_that_the_program_only_opened_keeps_another_programs_lines(project):
    code = 'log = open("log.txt", "a"); print(flush=True); input()'
    with UndoLog(always=True) as undo, program(code, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        with open("log.txt", "a") as log:
            log.write("theirs")
        job.communicate(b"\n")
        undo.settle()
    assert (project / "log.txt").read_text() == "real log.txt\ntheirs"


@pytest.mark.parametrize(
    "code",
    [
        'file = open("log.txt", "ab", 0); file.write(b"head"); os.write(os.dup(file.fileno()), b"data")',
        'import subprocess; subprocess.run(["/bin/cp", "log.txt", "a.pt"], env={"LD_PRELOAD": ""})',
        'os.system("env -i /bin/cp log.txt a.pt")',
        'os.wait() if os.posix_spawn("/bin/rm", ["rm", "a.pt"], {}) else None',
        'shutil.copytree(".", "../code"); shutil.rmtree("../code")',
        'os.makedirs("checkpoints/3"); open("checkpoints/3/fc1.npy", "w"); open("latest", "w")',
        'os.setxattr("large.pt", "user.a", b"1"); open("large.pt", "w"); os.getxattr("large.pt", "user.a")',
    ],
    ids=[
        "copied descriptor",
        "own environment",
        "env -i",
        "spawn",
        "copy of the project",
        "arrays",
        "attributes",
    ],
)
def test_less_usual_changes_work_and_are_undone(project, code):
    before = files_in(project)
    assert undone_after(code).notes == [] and files_in(project) == before


def test_a_change_that_cannot_be_logged_is_refused(project):
    code = """
        import resource
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        open("large.pt", "r+b")
    """
    with UndoLog(always=True) as undo:
        _, said = program(code, stderr=subprocess.PIPE, text=True).communicate()
        undo.settle()
    assert "large.pt was refused, since it could not be undone: File too large" in said and "OSError" in said


def test_a_program_cannot_delete_the_originals(project):
    before = files_in(project)
    undone_after('shutil.rmtree(".", ignore_errors=True); assert len(os.listdir()) == 1')
    assert files_in(project) == before


def killed_run(project):
    changes = 'Path("a.pt").write_text("zeros"); Path("large.pt").write_text("zeros"); shutil.rmtree("old")'
    code = f"""
        import os, subprocess, sys
        from memleak.undo.log import UndoLog
        UndoLog(always=True)
        subprocess.run([sys.executable, "-c", {PRELUDE + changes!r}])
        os.kill(os.getpid(), 9)
    """
    assert subprocess.run([sys.executable, write(project.parent / "killed.py", code)]).returncode == -9


def test_the_next_start_puts_things_back_but_not_what_was_written_since(project):
    before = files_in(project)
    killed_run(project)
    (project / "large.pt").write_text("trained since")
    said = list(recover())
    assert "put back" in said[0] and "large.pt was not put back" in said[2]
    assert files_in(project) == before | {"large.pt": mock.ANY}
    assert (project / "large.pt").read_text() == "trained since" and list(recover()) == []


def test_a_copy_of_the_project_does_not_undo_the_original(project, monkeypatch):
    killed_run(project)
    monkeypatch.chdir(shutil.copytree(project, project.with_name("copy"), symlinks=True))
    assert "copied or moved" in next(recover()) and (project / "a.pt").read_text() == "zeros"


def test_the_log_of_a_running_command_is_not_recovered(project):
    with UndoLog(always=True) as undo:
        assert program('Path("a.pt").write_text("zeros")').wait() == 0
        assert list(recover()) == [] and (project / "a.pt").read_text() == "zeros"
        undo.settle()


def test_a_signal_handler_can_write_on_a_small_stack(project):
    code = """
        import ctypes, mmap, signal, struct
        libc = ctypes.CDLL(None)
        guard, size = 2**17, 2**13 + libc.getauxval(51)  # AT_MINSIGSTKSZ
        memory = mmap.mmap(-1, guard + size)
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        assert not libc.mprotect(ctypes.c_void_p(start), guard, 0)
        assert not libc.sigaltstack(struct.pack("PiN", start + guard, 0, size), None)
        signal.signal(signal.SIGUSR1, lambda *_: None)
        log = os.open("log.txt", os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK)
        for descriptor in (os.pipe2(os.O_NONBLOCK)[1], log):
            os.write(descriptor, b"")
            signal.set_wakeup_fd(descriptor)
            signal.raise_signal(signal.SIGUSR1)
        os._exit(0)
    """
    with UndoLog(always=True) as undo:
        undo.begin_job()
        assert program(code).wait() == 0
        undo.settle()
