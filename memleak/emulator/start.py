"""The emulator's part in Python, which the driver starts while torch is imported."""

import wrapt

from memleak.emulator.launch import lone_rank


def adapt_libraries() -> str:
    """Arrange for each library that needs it to be adapted, once the program has imported it."""
    if lone_rank():
        from memleak.emulator import absent_peers

        wrapt.register_post_import_hook(absent_peers.adapt, "torch.distributed.distributed_c10d")
    return ""
