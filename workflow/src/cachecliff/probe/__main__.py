"""`cachecliff probe` for a node that has only NumPy and the device's back end."""

import argparse
import signal
import sys
from pathlib import Path

from cachecliff.errors import CachecliffError, print_failure
from cachecliff.probe.command import probe_command
from cachecliff.process import use_utf8


def main() -> int:
    use_utf8()
    parser = argparse.ArgumentParser(
        prog="python -m cachecliff.probe",
        description="Measure how much of a blob survives in this device's L2 as other traffic pushes it out.",
    )
    parser.add_argument("--device", help="cpu or cuda (default: the protocol's, else cpu)")
    parser.add_argument("--seal", type=Path, metavar="FILE", help="run this seal's protocol on its device")
    parser.add_argument("--seal-sha256", metavar="HEX", help="refuse a seal with another digest")
    parser.add_argument("--protocol", type=Path, metavar="FILE", help="run this unsealed protocol (JSON)")
    parser.add_argument(
        "--all", type=Path, dest="seals", help="run each seal in this folder that fits this machine"
    )
    parser.add_argument("--minutes", type=float, metavar="N", help="with --all: stop after this long")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="PATH", help="the measurement, or the folder for --all"
    )
    parser.add_argument("--force", action="store_true", help="let -o replace a file of another kind")
    try:
        probe_command(**vars(parser.parse_args()))
    except (CachecliffError, OSError) as error:
        return print_failure(error)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


if __name__ == "__main__":
    sys.exit(main())
