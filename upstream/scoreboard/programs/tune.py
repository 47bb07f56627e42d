"""Runs one of torchtune's recipes from its package, on made-up samples, and reads the peak that it logs."""

import os
import sys
import tempfile

import tune_parts
from rows import measure_each
from torch._inductor.kernel import flex_attention
from torchtune._cli.tune import main as tune

# torch 2.6 rejects its own default tiles for this kernel on an A100. Tile sizes change no allocation.
flex_attention._get_default_config_bwd = lambda query: (64, 64, 4, 1)


def measure(recipe, config, **overrides):
    with tempfile.TemporaryDirectory() as output:
        overrides |= {
            "checkpointer.checkpoint_dir": os.environ["WEIGHTS"],
            "checkpointer.checkpoint_files": "[model.safetensors]",
            "checkpointer.output_dir": output,
            "output_dir": output,
            "tokenizer._component_": "tune_parts.Tokenizer",
            "dataset._component_": "tune_parts.samples",
            "metric_logger._component_": "tune_parts.Logger",
        }
        sys.argv = ["tune", "run", recipe, "--config", config, *(f"{k}={v}" for k, v in overrides.items())]
        try:
            tune()
        except tune_parts.Measured as measured:
            return measured.peak
    raise SystemExit("The recipe ended before it had logged its peak.")


if __name__ == "__main__":
    measure_each(measure)
