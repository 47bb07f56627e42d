"""The kinds of device, each with a probe that counts its tensor bytes. This file imports no torch."""

# Besides the CPU. Each names a module here that has the functions of `base.Kind`.
KINDS = ("cuda", "sim")
