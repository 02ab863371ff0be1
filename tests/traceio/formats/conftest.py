import pytest

from tests.traceio.formats.agent_rows import reader


@pytest.fixture
def read_records(tmp_path):
    """Write records as JSON lines, and read them with the given options."""
    return reader(tmp_path)
