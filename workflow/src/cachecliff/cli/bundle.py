from pathlib import Path
from typing import Annotated

import typer

from cachecliff.cli._run_options import Folder, Force
from cachecliff.cli.verify import PublishedName


def bundle(
    folder: Folder = Path(),
    name: PublishedName = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="The archive to write.  [default: NAME.zip]")
    ] = None,
    force: Force = False,
) -> None:
    """Pack a run's results and receipts into one RO-Crate archive.

    The run is verified first. The same run always gives the same bytes, and `verify` reads them directly.

    \b
    Example:
      cachecliff bundle --name local -o local.zip
    """
    from cachecliff import InputError
    from cachecliff.files import BUNDLE, claim_output, sha256_file
    from cachecliff.receipts.bundle import write_bundle
    from cachecliff.receipts.verify import verified
    from cachecliff.studies.audit import CHECKS

    with verified(folder, name, CHECKS) as history:
        output = output or Path(f"{history.files.run}.zip")
        if output.suffix.lower() != ".zip":
            raise InputError(f"{output}: a bundle's name ends in .zip.")
        kept = [(folder / part).resolve() for part in ("results", "receipts")]
        if output.resolve() == folder.resolve() or any(map(output.resolve().is_relative_to, kept)):
            raise InputError(f"{output} would change the run that it packs. Give another place with -o.")
        with claim_output(output, BUNDLE, [], force).writing() as partial:
            write_bundle(history.files, history.manifest, partial)
            sha256 = sha256_file(partial)
    print(f"{sha256}  {output}")
