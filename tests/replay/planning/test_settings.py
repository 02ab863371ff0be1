import pytest

from replay.planning.settings import Settings
from traceio.common.errors import TraceError


@pytest.mark.parametrize(
    ("name", "value"), [("timeout", None), ("timeout", 1e9), ("warmup", None), ("goodput", "ttft_ms=500")]
)
def test_a_value_of_the_wrong_kind_is_refused_by_its_option(name, value):
    with pytest.raises(TraceError, match=f"--{name} must be"):
        Settings(**{name: value})
