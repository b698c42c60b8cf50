import pytest

from cachecliff.traces import read_trace
from traces.logs import write


@pytest.fixture
def read(tmp_path):
    """Read these logs, each saved as a file of its own."""
    return lambda *logs, **options: read_trace(
        [write(tmp_path / (f"log{at}" if logs[1:] else "log"), log) for at, log in enumerate(logs)], **options
    )
