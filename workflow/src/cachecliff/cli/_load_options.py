"""The options that say how a log's requests arrive. They are the arguments of `workload_of`."""

from typing import Annotated

import typer

from cachecliff.cli._counts import count_option

RateScale = Annotated[
    float | None,
    typer.Option("--rate-scale", metavar="X", help="Send the requests X times as fast as logged."),
]
Concurrency = Annotated[
    int | None,
    count_option("Ignore the log's times: N clients each send the next request on getting a reply."),
]
Sessions = Annotated[
    int | None,
    count_option("Run N conversations at once. Each waits for its reply and keeps its think time."),
]
REPEAT = count_option("With --sessions or --concurrency: play N copies of the log that share no blocks.")
Repeat = Annotated[int, REPEAT]
TIES = typer.Option(
    "--ties",
    metavar="spread|keep",
    help="Spread requests that a coarse clock gave one time over its tick. [default: spread]",
    show_default=False,
)
Ties = Annotated[str, TIES]
OutputTokens = Annotated[int | None, count_option("Give every reply N tokens. [default: as logged]")]
