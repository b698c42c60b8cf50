"""The layout of an answer on the terminal."""

from collections.abc import Iterable
from textwrap import fill

Table = list[list[str]]
"""The first row is the headings."""
WIDTH = 100


def columns(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)


def paragraphs(texts: Iterable[str]) -> str:
    return "\n".join(
        fill(text, WIDTH, break_on_hyphens=False, break_long_words=False) for text in texts if text
    )


def blocks(*parts: str) -> str:
    return "\n\n".join(filter(None, parts)) + "\n"
