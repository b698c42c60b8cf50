from pathlib import Path
from typing import Annotated

import typer

from cachecliff.cli._run_options import Force


def probe(
    device: Annotated[
        str | None, typer.Option(metavar="cpu|cuda", help="Default: the protocol's device, else cpu.")
    ] = None,
    seal: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Run this seal's protocol, on its device only.")
    ] = None,
    seal_sha256: Annotated[
        str | None, typer.Option(metavar="HEX", help="Refuse a seal with another digest.")
    ] = None,
    protocol: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Run this unsealed protocol (JSON).")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="PATH", help="The measurement, or the folder for --all."),
    ] = None,
    seals: Annotated[
        Path | None,
        typer.Option("--all", metavar="SEALS", help="Run each seal in this folder that fits this machine."),
    ] = None,
    minutes: Annotated[
        float | None, typer.Option(metavar="N", help="With --all: stop after this long.")
    ] = None,
    force: Force = False,
) -> None:
    """Measure the L2 survival cliff of this CPU or GPU.

    A producer writes a blob, a polluter reads other memory, and a consumer times its reads of the blob.
    The CUDA path has not yet run on hardware.

    \b
    Examples:
      cachecliff probe --device cpu -o cpu.json
      cachecliff probe --all results/published -o measured --minutes 9
    """
    from cachecliff.probe.command import probe_command

    probe_command(device, seal, seal_sha256, protocol, output, seals, minutes, force)
