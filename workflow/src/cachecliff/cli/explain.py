from pathlib import Path
from typing import Annotated

import typer

from cachecliff.cli.verify import Place, PublishedName


def explain(
    subject: Annotated[
        str,
        typer.Argument(
            metavar="SUBJECT", help="A claim's id or value, a result file, or the start of its digest."
        ),
    ],
    place: Place = Path(),
    name: PublishedName = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the chain as JSON.")] = False,
) -> None:
    """Show the chain from a number back to its sources.

    The run is verified first. A path such as results/local/report.html names its run, so it needs no --name.

    \b
    Example:
      cachecliff explain 13.004
    """
    import json
    import re

    from cachecliff import CachecliffError
    from cachecliff.receipts.checks import MALFORMED
    from cachecliff.receipts.layout import NAME_PATTERN
    from cachecliff.receipts.verify import verified
    from cachecliff.records import encode
    from cachecliff.runner import explain as chain
    from cachecliff.studies.audit import CHECKS

    if not name and (within := re.match(f"(.*/)?results/({NAME_PATTERN})/", subject)):
        name, place = within[2], Path(within[1] or "") if place == Path() else place
    with verified(place, name, CHECKS) as history:
        try:
            found = chain.explain(history, subject)
            print(json.dumps(encode(found), indent=1) if as_json else chain.as_text(found))
        except MALFORMED as error:
            raise CachecliffError(
                f"the chain of {subject!r} holds a malformed result ({error!r:.120})."
            ) from error
