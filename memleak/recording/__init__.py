"""The sampler, and the capture that it writes. Only the sampler and the headroom check import torch."""
