"""`memleak weights`: make a model's folder that the emulator loads, from its config alone."""

from pathlib import Path

import click

from memleak.cli.streams import echo
from memleak.model.units import format_bytes
from memleak.system.text import printable


@click.command("weights")
@click.argument("source", metavar="SOURCE")
@click.argument("folder", metavar="FOLDER")
@click.option(
    "--dtype",
    type=click.Choice(["bfloat16", "float16", "float32"]),
    help="The type of the weights. The default is the config's, or else float32.",
)
def command(source: str, folder: str, dtype: str | None) -> None:
    """Make weights with no data, for an emulated GPU.

    SOURCE is a config.json of transformers, a folder with one, or a model's name on the Hugging Face Hub.
    FOLDER gets the config, the tokenizer and a safetensors file that ends after its header. No weights are
    downloaded, and no file is overwritten.
    """
    from memleak.weights.making import make_weights

    made = make_weights(source, Path(folder), dtype)
    echo(
        f"Wrote {printable(folder)}: {made.architecture} in {made.dtype}, whose {made.tensors:,} tensors "
        f"stand for {format_bytes(made.data_bytes)}.\n"
        "On an emulated GPU, from_pretrained loads them as zeros. Anywhere else it refuses them."
    )
