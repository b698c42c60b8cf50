"""The failures that a user sees as a message and an exit status, without a traceback."""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class CachecliffError(Exception):
    """A check or a job failed."""

    exit_code = 1


class InputError(CachecliffError):
    """Bad input. The message names the file, the place, the cause and the way out."""

    exit_code = 2


def unknown_name(kind: str, name: str, known: Iterable[str]) -> InputError:
    """The error for a misspelt name, with the nearest known one."""
    choices = sorted(known)
    close = get_close_matches(name.lower(), choices, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return InputError(f"unknown {kind} {name!r}.{hint} Known: {', '.join(choices) or 'none'}.")


@contextmanager
def naming(place: object) -> Iterator[None]:
    """Put the place of bad input before its message."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def print_failure(error: CachecliffError | OSError) -> int:
    """Tell the user, and give the exit status. A path that cannot be used is bad input."""
    if isinstance(error, CachecliffError):
        message, status = str(error), error.exit_code
    else:
        bad_path = FileNotFoundError | IsADirectoryError | NotADirectoryError | PermissionError
        place = f"{error.filename}: " if error.filename else ""
        message, status = f"{place}{error.strerror or error}", 2 if isinstance(error, bad_path) else 1
    print(f"error: {message}", file=sys.stderr)
    return status
