"""On a real Ray of two nodes, all work gives what it gives here, also when a node dies under it."""

import copy
import io
import itertools
import json
import os
import random
import shutil
import signal
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from datetime import datetime
from functools import partial
from pathlib import Path
from unittest import mock

import polars as pl
import pytest

import _datasys_trace_cli
import analysis
import traceio
import tracesim
from tests.ray_fixture import ROOT
from tests.replay.text_support import THINKING_TEMPLATE, ask, small_tokenizer, write_rows
from tests.traceio.ingest import test_parts
from tests.traceio.inplace import test_in_place
from tests.traceio.reader_rows import mooncake, swiss, write
from tests.traceio.text import test_bucketing
from traceio import TraceError, stored
from traceio.common import cluster, remote
from traceio.inplace import opening, repeats, scanned
from traceio.text import bucketing


def whole(trace):
    return trace.requests.collect().to_dicts(), json.dumps(stored.describe(trace))


def reading(folder, ray, patch):
    found = []
    for seed, (kind, text) in enumerate(test_parts.TEXTS.items()):
        draw = random.Random(seed)
        test_parts.cut_anywhere(patch, draw, 2000)
        path = write(folder / f"{kind}.log", text(draw))
        for skip_bad in (True, False):
            trace = test_in_place.outcome(traceio.read, path, cache=False, skip_bad=skip_bad, ray=ray)
            found.append(trace if isinstance(trace, str) else whole(trace))
    assert any(", line " in each for each in found if isinstance(each, str))
    mixed = pl.DataFrame([swiss(n) for n in range(9)]).to_pandas().astype(object)
    mixed.loc[3, "reported_token_input"] = "7"
    return [*found, whole(traceio.read(mixed, ray=ray))]


def in_place(folder, patch, ray):
    if not (path := folder / "chutes.parquet").exists():
        rows = test_in_place.shard(random.Random(0), True, "text", datetime(2025, 1, 1), 0.05, size=240)
        rows.write_parquet(path, row_group_size=80)
    patch.setattr(opening, "FEWEST_ROWS", 1)
    patch.setattr(opening, "PART_ROWS", 80)
    patch.setattr(repeats, "BUCKET_ROWS", 100)
    trace = traceio.read(path, cache=False, skip_bad=True, ray=ray)
    assert isinstance(trace, scanned.ScannedTrace) and trace.quality.duplicates and trace.quality.bad_rows
    return trace


def first_pass(folder, ray, patch):
    trace = in_place(folder, patch, ray)
    error = test_in_place.outcome(traceio.read, trace.files[0], cache=False, ray=ray)
    return error, whole(trace.select(model="a"))


def tables(folder, ray, patch):
    trace = traceio.read(in_place(folder, patch, None), ray=ray)
    made = [analysis.summary(trace), analysis.latency(trace, "model"), analysis.tokens(trace)]
    made.append(analysis.arrivals(trace.select(status="ok")))
    return [(table.account, table.to_dicts()) for table in made]


def bucketize(folder, ray, patch):
    if not (log := folder / "log.jsonl").exists():
        # The second node lives in another time zone.
        small_tokenizer(folder, "{{ 'Hour ' * strftime_now('%H') | int }}" + THINKING_TEMPLATE)
        odd = ask(test_bucketing.IMAGE, timestamp="2025-08-01T00:00:00Z")
        write_rows(log, [*test_bucketing.conversations(60), odd])
    patch.setattr(bucketing, "_PIECE_BYTES", 3000)
    patch.setattr(bucketing, "datetime", mock.Mock(now=lambda: datetime(2025, 1, 1, 3)))
    return whole(traceio.bucketize(traceio.read(log), folder / "out.parquet", tokenizer=folder, ray=ray))


def traffic(folder, patch):
    patch.setattr(remote, "_SHARED_BYTES", 1000)
    draw, rows = random.Random(0), []
    for n in range(300):
        ids = [draw.randrange(4), 10 + n]
        rows.append(mooncake(n, timestamp=n * 20, input_length=1000, output_length=20, hash_ids=ids))
    shutil.rmtree(folder / "out", ignore_errors=True)
    return traceio.read(write(folder / "traffic.jsonl", rows))


def plan(folder, ray, patch):
    options = {"profile": test_bucketing.PROFILE, "slo": "ttft_p99=150ms", "max_num_batched_tokens": 2048}
    answer = tracesim.plan(traffic(folder, patch), out=folder / "out", ray=ray, **options)
    assert answer.replicas > 1
    return answer.summary


def sweep(folder, ray, patch):
    options = {"profile": test_bucketing.PROFILE, "speeds": "0.25,0.5,1,2", "replicas": 2}
    made = tracesim.sweep(traffic(folder, patch), out=folder / "out", ray=ray, **options)
    requests = sorted(made.path.glob("*/*/requests.parquet"))
    assert len(requests) == 4
    return made.summary, [pl.read_parquet(path).to_dicts() for path in requests]


def result(work, folder, ray=None):
    with pytest.MonkeyPatch.context() as patch:
        return work(folder, ray, patch)


@contextmanager
def in_turns(address, around):
    """The nodes are offered the tasks in turn, the second node first. Each task runs as `around(task)`."""
    ray, pack, send = cluster.connect(address), remote.Link.pack, remote.Link.send
    nodes = sorted(cluster.nodes(ray), key=lambda node: "node:__internal_head__" in node["Resources"])
    places = itertools.cycle(nodes)

    def placed(link, parcel):
        wish = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(next(places)["NodeID"], True)
        link = copy.copy(link)
        link._remote = link._remote.options(scheduling_strategy=wish)
        return send(link, parcel)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(remote.Link, "send", placed)
        patch.setattr(remote.Link, "pack", lambda link, task: pack(link, partial(around, task)))
        yield


def marking(folder, trap, task):
    """It leaves the node's mark. With a `trap`, the second node never answers its second task."""
    found, mark = task(), folder / f"node-{os.environ['DATASYS_TEST_NODE']}"
    if trap and mark.name == "node-1" and mark.exists():
        stay(folder, task)
    mark.touch()
    return found


def stay(folder, task):
    (folder / "stuck").touch()
    time.sleep(600)


def on_both_nodes(work, folder, address, trap=False):
    with in_turns(address, partial(marking, folder, trap)):
        found = result(work, folder, address)
    for number in (0, 1):
        (folder / f"node-{number}").unlink()  # which fails if that node finished no task
    return found


def once_stuck(folder, action, call, *arguments):
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(call, *arguments)
        while not (folder / "stuck").exists():
            assert not wait([running], 0.05).done, running.result()
        action()
        return running.result()


@pytest.mark.parametrize("work", [reading, first_pass, tables, bucketize, plan, sweep])
def test_results_are_the_local_ones_also_when_a_node_is_killed_midway(ray_cluster, tmp_path, work):
    expected = result(work, tmp_path)
    run = partial(ray_cluster.call, on_both_nodes, work, tmp_path, ray_cluster.address)
    if work not in (plan, sweep):  # their tasks stand alone, so the run below shows as much
        assert run() == expected
    try:
        assert once_stuck(tmp_path, ray_cluster.kill, run, True) == expected
    finally:
        ray_cluster.revive()


def command(folder, *arguments):
    """The status, output and notes of `datasys-trace`, run in this folder. All Parquet is read in place."""
    with (
        pytest.MonkeyPatch.context() as patch,
        chdir(folder),
        redirect_stdout(io.StringIO()) as out,
        redirect_stderr(io.StringIO()) as notes,
        pytest.raises(SystemExit) as ending,
    ):
        patch.setattr(opening, "FEWEST_ROWS", 1)
        patch.setattr(opening, "PART_ROWS", 20)
        patch.setattr(sys, "argv", ["datasys-trace", *arguments])
        _datasys_trace_cli.main()
    return ending.value.code, out.getvalue(), notes.getvalue()


def small_log(path, tokens=5):
    times = pl.datetime_range(datetime(2025, 1, 1), datetime(2025, 1, 1, 0, 59), "1m", eager=True)
    rows = pl.DataFrame({"timestamp": times, "input_tokens": tokens, "output_tokens": 7})
    rows.write_parquet(path, row_group_size=20)
    return path


def test_a_command_says_what_ray_did(ray_cluster, tmp_path):
    run, ray = partial(ray_cluster.call, command, tmp_path), ("--ray", ray_cluster.address)
    for tokens in (5, 6):  # the workers have seen the first file when the second takes its name
        small_log(tmp_path / "log.parquet", tokens)
        status, out, notes = run("summary", "log.parquet", "--json", *ray)
        assert status == 0 and "Ray ran " in notes and json.loads(out)["input_tokens"]["sum"] == 60 * tokens
    write(tmp_path / "log.jsonl", [mooncake(n) for n in range(9)])
    for said in ("Ray only read log.jsonl, in ", "Ray had nothing to do: log.jsonl was already read"):
        status, _, notes = run("summary", "log.jsonl", *ray)
        assert status == 0 and said in notes and "ran on this machine alone" in notes


def test_a_file_that_the_nodes_lack_or_see_otherwise_is_refused(ray_cluster, tmp_path):
    path = f"/proc/self/cwd/{tmp_path.name}.parquet"  # each process has its own
    small_log(tmp_path / Path(path).name)
    run = partial(ray_cluster.call, command, tmp_path, "summary", path, "--ray", ray_cluster.address)
    status, _, notes = run()
    assert status == 2 and f"cannot read {path}: No such file" in notes and "at the same path" in notes
    other = small_log(ray_cluster.folder / Path(path).name, tokens=6)
    shutil.copystat(tmp_path / other.name, other)
    status, _, notes = run()
    assert status == 2 and f"has another {path}" in notes
    shutil.copy2(tmp_path / other.name, other)
    assert run()[0] == 0


def replacing_after(path, task):
    found = task()
    small_log(path.with_suffix(f".{os.getpid()}"), tokens=6).replace(path)
    return found


def changed_midway(folder, address, path, changed):
    with in_turns(address, partial(replacing_after, changed)):
        return command(folder, "summary", path, "--no-cache", "--ray", address, "--jobs", "1")


def test_a_file_that_changes_under_a_task_is_refused(ray_cluster, tmp_path):
    run = partial(ray_cluster.call, changed_midway, tmp_path, ray_cluster.address)
    shared = small_log(tmp_path / "changing.parquet")
    status, _, notes = run(shared.name, shared)
    assert status == 2 and "changing.parquet was rewritten while it was read" in notes
    theirs = Path(shutil.copy2(small_log(shared), ray_cluster.folder))
    status, _, notes = run(f"/proc/self/cwd/{shared.name}", theirs)
    assert status == 2 and "has another /proc/self/cwd/changing.parquet" in notes


def two_tasks(folder, ray, patch):
    return list(remote.OnRay(ray)(int for _ in range(2)))


def convert_for_ever(address):
    with in_turns(address, partial(stay, Path.cwd())):
        sys.argv = ["datasys-trace", "convert", "log.parquet", "-o", "out.parquet", "--ray", address]
        _datasys_trace_cli.main()


def test_ctrl_c_ends_the_tasks_and_leaves_the_cluster_usable(ray_cluster, tmp_path):
    small_log(tmp_path / "log.parquet")
    program = f"from tests.test_ray import convert_for_ever; convert_for_ever({ray_cluster.address!r})"
    options = {"cwd": tmp_path, "stderr": -1, "text": True}
    child = ray_cluster.popen([sys.executable, "-c", program], {"PYTHONPATH": str(ROOT)}, **options)
    _, notes = once_stuck(tmp_path, partial(child.send_signal, signal.SIGINT), child.communicate)
    assert child.returncode == 130 and notes.endswith("Interrupted.\n") and "Traceback" not in notes
    assert sorted(path.name for path in tmp_path.iterdir()) == ["log.parquet", "stuck"]
    # Each node has one CPU, which a task that went on would hold.
    assert ray_cluster.call(on_both_nodes, two_tasks, tmp_path, ray_cluster.address) == [0, 0]


def test_nodes_with_other_code_are_refused(ray_cluster, tmp_path):
    for package in cluster._PACKAGES:
        shutil.copytree(ROOT / package, tmp_path / package, ignore=shutil.ignore_patterns("*.nb?"))
    shutil.copy(_datasys_trace_cli.__file__, tmp_path)
    with (tmp_path / "tracesim" / "slo.py").open("a") as file:
        file.write("# a later commit\n")
    ran = ray_cluster.run("check", "sample", "--ray", ray_cluster.address, env={"PYTHONPATH": str(tmp_path)})
    assert ran.returncode == 2 and not ran.stdout
    assert f"has datasys-trace {cluster.installed()['datasys-trace']}, not " in ran.stderr
    assert "Install the same versions on every node" in ran.stderr and "Traceback" not in ran.stderr


def with_own_module(folder, address):
    (folder / "our_format.py").write_text("def rule(): pass")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        return list(remote.OnRay(address)(task for task in [__import__("our_format").rule]))


def test_code_that_a_node_lacks_is_named(ray_cluster, tmp_path):
    with pytest.raises(TraceError, match=r"lacks code that this work needs \(No module named 'our_format'"):
        ray_cluster.call(with_own_module, tmp_path, ray_cluster.address)


def test_a_wait_ends_when_no_node_with_a_cpu_is_left(monkeypatch):
    monkeypatch.setattr(cluster, "_WAITS_A_LOOK", 2)
    ray = mock.Mock(**{"get.side_effect": [TimeoutError] * 9, "exceptions.GetTimeoutError": TimeoutError})
    ray.nodes.return_value = [{"Alive": True, "Resources": {}}, {"Alive": False, "Resources": {"CPU": 4}}]
    with pytest.raises(TraceError, match="no live node with a CPU"):
        cluster.fetch(ray, object())


def test_no_result_takes_the_place_of_a_task_that_could_not_be_sent(monkeypatch):
    def send(task):
        if task() == 1:
            raise OSError("the object store is full")
        return remote.Sent(task(), 0)

    link = mock.Mock(cpus=1, pack=lambda task: task, send=send, receive=lambda sent: sent.answer)
    monkeypatch.setattr(remote, "Link", lambda *_: link)
    results = remote.OnRay("auto")(partial(int, number) for number in range(4))
    assert next(results) == 0
    with pytest.raises(OSError, match="is full"):
        next(results)


def test_without_the_extra_the_error_has_the_install_line(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setitem(sys.modules, "ray.exceptions", None)
    status, _, notes = command(tmp_path, "summary", "sample", "--ray", "auto")
    assert status == 2 and "pip install '.[ray]'" in notes


def where_nothing_answers(folder):
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with mock.patch.object(cluster, "_resolved", str):  # Ray would go to the machine's outer address
            return address, command(folder, "summary", "sample", "--ray", address)


def test_an_address_with_no_cluster_is_refused(ray_cluster, tmp_path):
    address, (status, _, notes) = ray_cluster.call(where_nothing_answers, tmp_path)
    assert status == 2 and f"No Ray cluster answers at {address} (Connection refused)" in notes


@pytest.mark.parametrize("address", ["", "local", "head", "ray://head:10001", "head:0", 6379])
def test_what_is_no_address_is_refused(address):
    with pytest.raises(TraceError, match="Give HOST:PORT"):
        traceio.read("sample", ray=address)
