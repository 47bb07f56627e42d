"""The process that imports torch once and forks a fresh worker for each job.

It reads one line for each order: a job's file, or an empty line to kill the running job. It answers
each job with the worker's exit code. When its input closes, however the supervisor ended, it leaves
nothing behind.
"""

import contextlib
import ctypes
import os
import pickle
import select
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
from importlib import import_module
from pathlib import Path

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def main(orders: int, answers: int, folder: Path) -> None:
    adopt_orphans()
    try:
        _preload()
        with os.fdopen(orders, "rb", buffering=0) as lines:
            os.write(answers, b"ready\n")
            while line := lines.readline():
                if line.strip():
                    code = _run(Path(os.fsdecode(line.rstrip(b"\n"))), orders, answers)
                    os.write(answers, f"{code}\n".encode())
    except BrokenPipeError:
        pass
    finally:
        kill_descendants()
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # unloading torch takes longer than a small job


def adopt_orphans() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that `finally` blocks still clean up
    if sys.platform == "linux":  # orphans become our children, so that even daemons are found
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _preload() -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", message="Failed to initialize NumPy")
        import_module("memleak.runner.worker")
    import_module("memleak.devices.registry").cpu_probe()


def _run(job_file: Path, orders: int, answers: int) -> int:
    job = pickle.loads(job_file.read_bytes())
    with warnings.catch_warnings():
        # BLAS threads are idle, and start again in the child.
        warnings.simplefilter("ignore", DeprecationWarning)
        pid = os.fork()
    if pid == 0:
        try:
            os.close(orders)
            os.close(answers)
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            _prefer_as_oom_victim()
            # Whatever the workload leaves in temporary files goes with the job's folder.
            os.environ["TMPDIR"] = tempfile.tempdir = str(job.folder / "t")
            import_module("memleak.runner.worker").work(job)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    while True:
        ended, status = os.waitpid(-1, os.WNOHANG)
        if ended == pid:
            break
        if not ended and select.select([orders], [], [], 0.005)[0]:
            _freeze_descendants()
            os.kill(pid, signal.SIGKILL)
            status = os.waitpid(pid, 0)[1]
            break
    kill_descendants()
    return os.waitstatus_to_exitcode(status)


def _prefer_as_oom_victim() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text("1000")


def _freeze_descendants() -> None:
    """A rank that saw the others die would report that, in place of where it was stuck."""
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.suspend()


def kill_descendants() -> None:
    while descendants := psutil.Process().children(recursive=True):
        for process in descendants:
            with contextlib.suppress(psutil.Error):
                process.kill()
        with contextlib.suppress(ChildProcessError):
            os.waitpid(-1, 0)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), Path(sys.argv[3]))
