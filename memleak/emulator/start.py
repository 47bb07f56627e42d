"""The emulator's part in Python, which the driver starts while torch is imported."""

import atexit

import wrapt

from memleak.emulator import absent_peers, absent_weights, bitsandbytes_kernels, deepspeed_kernels, lone_saves
from memleak.emulator.launch import lone_rank
from memleak.emulator.shutdown import wait_for_backward_threads


def adapt_libraries() -> str:
    """Arrange for each library that needs it to be adapted, once the program has imported it."""
    wrapt.register_post_import_hook(bitsandbytes_kernels.adapt_functions, "bitsandbytes.functional")
    wrapt.register_post_import_hook(bitsandbytes_kernels.adapt_operators, "bitsandbytes.backends.cuda.ops")
    wrapt.register_post_import_hook(deepspeed_kernels.adapt, "deepspeed.ops.adam.fused_adam")
    wrapt.register_post_import_hook(absent_weights.adapt, "safetensors")
    if lone_rank():
        wrapt.register_post_import_hook(absent_peers.adapt, "torch.distributed.distributed_c10d")
        for module in lone_saves.WRAPPERS:
            wrapt.register_post_import_hook(lone_saves.adapt, module)
    atexit.register(wait_for_backward_threads)
    return ""
