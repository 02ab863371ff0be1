import itertools

import pytest

import replay
from tests.replay.replaying import NO_TOKENIZER


@pytest.fixture
def play(tmp_path, monkeypatch):
    """`replay.run` on a fake server, without the seconds that drawing the report takes."""
    monkeypatch.setattr("replay.writing.write_report", lambda run: None)
    folders = (tmp_path / f"run{number}" for number in itertools.count())

    def play(trace, server, **options):
        defaults = {"out": next(folders), "tokenizer": NO_TOKENIZER}
        return replay.run(trace, url=getattr(server, "url", server), **defaults | options)

    return play
