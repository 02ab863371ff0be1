"""Fixtures of the analyses' tests."""

import pytest

from analysis.cli.commands import main
from tests.analysis.cache.traces import write_rows
from traceio.cli.commandline import run_command


@pytest.fixture
def run(capsys):
    def run(*args):
        with pytest.raises(SystemExit) as stop:
            run_command(main, list(map(str, args)))
        return stop.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def sample(samples):
    return samples / "qwen3-32b-buckets.jsonl"


@pytest.fixture
def tiny(tmp_path):
    lists = [[1, 2, 3], [1, 2, 4], [9, 2], [1, 2, 3]]
    rows = [
        {"timestamp": 1000 * n, "input_length": 512 * len(ids) - 12, "output_length": 1, "hash_ids": ids}
        for n, ids in enumerate(lists)
    ]
    return write_rows(tmp_path / "tiny.jsonl", rows)
