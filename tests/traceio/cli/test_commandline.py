"""What every command owes its user: any output encoding, Ctrl-C, and no litter after a kill."""

import io
import json
import signal
import sys
from contextlib import suppress

import click
import pytest

from _datasys_trace_cli import _Verbs
from tests.traceio.processes import python
from traceio.cli.commandline import run_command
from traceio.common.atomic import replacing
from traceio.common.display import progress

MODEL = "模型é😀"


def status_of(command, *arguments):
    with pytest.raises(SystemExit) as end:
        run_command(command, list(map(str, arguments)))
    return end.value.code


@pytest.fixture
def printed(write, monkeypatch):
    """The output of a command on a log of two models, where the encoding is Windows' Western one."""
    row = {"reported_token_input": 16, "reported_token_output": 1, "token_count": 16, "bucket_ids": [1]}
    log = write("日志.jsonl", row | {"model": MODEL}, row | {"id": "b", "model": "plain"})

    def printed(*arguments):
        monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "cp1252"))
        assert status_of(_Verbs(), *arguments, log) == 0
        return out.buffer.getvalue().decode("cp1252")

    return printed


@pytest.mark.parametrize("verb", ["summary", "tokens", "arrivals", "reuse"])
def test_a_name_that_the_output_cannot_hold_is_spelled_out(printed, verb):
    assert r"\u6a21\u578bé\U0001f600" in printed(verb, "--by", "model")
    assert json.dumps(MODEL) in printed(verb, "--by", "model", "--json")


def test_spelled_out_names_keep_a_table_aligned(printed):
    assert printed("check").startswith(r"\u65e5\u5fd7.jsonl")
    lines = printed("arrivals", "--table", "peaks", "--by", "model").splitlines()[1:5]
    assert len(set(map(len, lines))) == 1


def swallow_ctrl_c():
    with suppress(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)


def test_a_swallowed_ctrl_c_leaves_the_old_file(tmp_path):
    (out := tmp_path / "out").write_text("old")

    @click.command()
    def command():
        with replacing(out) as temporary:
            temporary.write_text("new")
            swallow_ctrl_c()

    assert (status_of(command), out.read_text(), list(tmp_path.iterdir())) == (130, "old", [out])


def test_a_swallowed_ctrl_c_ends_the_work_at_its_next_step():
    done = []

    @click.command()
    def command():
        with progress("Working") as advance:
            for step in range(5):
                advance(1)
                done.append(step)
                if step == 1:
                    swallow_ctrl_c()

    assert (status_of(command), done) == (130, [0, 1])


def test_ctrl_c_that_a_library_turns_into_another_error_is_no_traceback():
    @click.command()
    def command():
        swallow_ctrl_c()
        raise ImportError("partially initialized module")

    assert status_of(command) == 130


def test_results_are_saved_in_answer_to_ctrl_c(tmp_path):
    @click.command()
    def command():
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            with replacing(tmp_path / "out") as temporary:
                temporary.write_text("so far")
            raise

    assert (status_of(command), (tmp_path / "out").read_text()) == (130, "so far")


def test_ctrl_c_is_heard_once_polars_has_set_its_own_handler(tmp_path):
    code = """
import contextlib, signal, click
from traceio.cli.commandline import run_command

@click.command()
def command():
    import polars
    with contextlib.suppress(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)

run_command(command, [])
"""
    assert python("-c", code, cwd=tmp_path, check=False).returncode == 130


def test_a_writer_clears_what_a_killed_one_left_and_spares_a_live_one(tmp_path):
    code = """
import os
from traceio.common.atomic import replacing
with replacing("out/a[1].csv"):
    os.kill(os.getpid(), 9)
"""
    python("-c", code, cwd=tmp_path, check=False)
    (left,) = (tmp_path / "out").iterdir()
    with replacing(out := tmp_path / "out/a[1].csv") as slow:
        slow.write_text("slow")
        with replacing(out) as quick:
            quick.write_text("quick")
    assert (left.exists(), out.read_text(), list(out.parent.iterdir())) == (False, "slow", [out])
