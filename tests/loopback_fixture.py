"""The `loopback` fixture: `server = loopback(**settings)` starts a fake server for the length of a test."""

from contextlib import ExitStack

import pytest

from fakeserver.loopback import Loopback


@pytest.fixture
def loopback():
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(Loopback(**{"keep_bodies": True} | settings))
