"""A real Jupyter kernel, driven as a notebook would."""

import contextlib
import sys
import textwrap
from dataclasses import dataclass, field

from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import KernelManager


@dataclass
class Cell:
    number: int = 0
    status: str = ""
    printed: str = ""
    value: dict | None = None
    displays: list = field(default_factory=list)
    errors: list = field(default_factory=list)


@contextlib.contextmanager
def kernel(folder, prefix=()):
    """Yield a function that runs a cell. `prefix` goes in front of the kernel's command."""
    command = [*prefix, sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    manager = KernelManager(transport="ipc", ip=str(folder / "k"), connection_file=str(folder / "k.json"))
    manager._kernel_spec = KernelSpec(argv=[*command, f"--ipython-dir={folder}"], language="python")
    manager.start_kernel(cwd=str(folder))
    client = manager.client()
    client.start_channels()

    def run(code):
        cell = Cell()

        def take(message):
            kind, content = message["msg_type"], message["content"]
            if kind == "stream":
                cell.printed += content["text"]
            elif kind == "execute_result":
                cell.value = content["data"]
            elif kind == "display_data":
                cell.displays.append(content["data"])
            elif kind == "error":
                cell.errors.append(content)

        code = textwrap.dedent(code).strip()
        reply = client.execute_interactive(code, output_hook=take, stop_on_error=False, timeout=200)
        cell.number, cell.status = reply["content"]["execution_count"], reply["content"]["status"]
        return cell

    try:
        client.wait_for_ready(200)
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
