"""Workers on the two nodes of a real Ray. The fake server runs beside them, in the cluster's namespace."""

import os
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
from click.testing import CliRunner

import replay
from fakeserver.loopback import Loopback
from replay.cli import main
from replay.workers.on_ray import refuse_loopback
from tests.replay.planning.test_turns import chains
from tests.replay.replaying import NO_TOKENIZER, mooncake, trace_of, wait_for
from traceio import TraceError

KEY = "key-0123456789"


def beside(out, options, **server):
    """The nodes were started without the key, so it reaches them from here or not at all."""
    with (
        Loopback(api_key=KEY, **server) as server,
        mock.patch.dict(os.environ, DATASYS_TRACE_API_KEY=KEY),
        mock.patch("replay.writing.write_report"),
    ):
        trace, options = trace_of(*chains(6, 3, think_s=0.01)), options | {"out": out, "concurrency": 2}
        try:
            replay.run(trace, url=server.url, tokenizer=NO_TOKENIZER, **options)
        except TraceError as error:
            return str(error), server.stats()["requests"]
        return None, server.stats()["requests"]


def command_beside(*arguments):
    with Loopback() as server, mock.patch("replay.writing.write_report"):
        done = CliRunner().invoke(main, [*map(str, arguments), "--url", server.url], catch_exceptions=False)
        return done.output, server.stats()["requests"]


def test_the_command_sends_from_the_nodes(ray_cluster, tmp_path):
    trace, out = mooncake(tmp_path / "trace.jsonl", 6), tmp_path / "out"
    options = "--ray", ray_cluster.address, "--workers", 3, "--concurrency", 2, "--tokenizer", NO_TOKENIZER
    said, arrived = ray_cluster.call(command_beside, trace, "--out", out, *options)
    assert arrived == 6 and replay.load(out).requests["worker"].to_list() == [0, 1, 2] * 2
    assert "sent by 3 workers on Ray" in said and "clock offsets" in said
    assert re.search(r"Ray ran \d+ tasks on 2 nodes", said)


def test_a_run_that_loses_a_node_is_finished_on_the_other(ray_cluster, tmp_path):
    journal, options = tmp_path / "journal.jsonl", {"ray": ray_cluster.address, "timeout": 90}

    def cut_the_power():
        wait_for(lambda: journal.exists() and journal.read_text().count('"result"') == 8)
        ray_cluster.kill(1)

    with ThreadPoolExecutor(1) as thread:
        cutting, hanging = thread.submit(cut_the_power), {number: {"fault": "hang"} for number in (8, 9)}
        error, _ = ray_cluster.call(beside, tmp_path, options, script=hanging)
    cutting.result()
    try:
        assert "is gone: its process or its Ray node has ended." in error
        assert replay.load(tmp_path).summary["requests"]["ok"] == 8
        assert ray_cluster.call(beside, tmp_path, options | {"resume": True}) == (None, 10)
    finally:
        ray_cluster.start(1)
    run = replay.load(tmp_path)
    assert run.requests["status"].to_list() == ["ok"] * 18
    assert run.requests.select("part", "session", "worker").n_unique() == run.requests.n_unique(
        ["part", "session"]
    )
    assert [(one["part"], one["worker"]) for one in run.summary["workers"]] == [(0, 0), (0, 1), (1, 0)]
    assert all(
        abs(one["clock_offset_ms"]) <= one["clock_uncertainty_ms"] + 0.1 for one in run.summary["workers"]
    )
    files = (
        file
        for folder in (tmp_path, ray_cluster.folder)
        for file in Path(folder).rglob("*")
        if file.is_file()
    )
    assert not [file for file in files if KEY.encode() in file.read_bytes()]


@pytest.mark.parametrize("url", ["127.0.0.1:8000", "http://localhost:8000/v1", "http://[::1]:8000"])
def test_another_machines_loopback_is_another_server(url):
    refuse_loopback([url], [socket.gethostname()])
    with pytest.raises(TraceError, match=r"On the Ray node other, .* is that node itself"):
        refuse_loopback([url], [socket.gethostname(), "other"])
