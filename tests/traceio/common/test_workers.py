"""Tasks run side by side, give their results in order, and stop when they should."""

import itertools
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import nbformat
import pytest
from nbclient import NotebookClient

from tests.traceio.processes import python
from tests.traceio.reader_rows import swiss, write
from traceio.common import workers


def ours():
    return [thread for thread in threading.enumerate() if thread.name.startswith("datasys-trace")]


def test_tasks_run_at_once_and_few_are_taken_ahead():
    together, taken = threading.Barrier(3, timeout=30), []

    def task(n):
        if n < 3:
            together.wait()
        return n

    results = workers.Threads(3)(taken.append(n) or partial(task, n) for n in itertools.count())
    assert list(itertools.islice(results, 5)) == [0, 1, 2, 3, 4]
    results.close()
    assert len(taken) <= 9 and not ours()


@pytest.mark.parametrize("jobs", [1, 3])
@pytest.mark.parametrize("death", [MemoryError, SystemExit])
def test_a_worker_s_death_is_raised_in_its_turn_and_ends_the_others(jobs, death):
    def die():
        raise death

    def endless():
        while True:
            workers.check()
            time.sleep(0.001)

    def tasks():
        yield from (lambda: "first", die, endless)
        raise OSError

    results = workers.Threads(jobs)(tasks())
    assert next(results) == "first"
    with pytest.raises(death):
        next(results)
    assert not ours()


SMALL_PARTS = """
import traceio
from traceio.parse import batch, textfile
textfile.CHUNK_BYTES = batch.BATCH_BYTES = 5000
"""
READ = "print(traceio.read('t.jsonl', jobs=3, cache=False).num_requests)"


@pytest.fixture
def folder(tmp_path):
    write(tmp_path / "t.jsonl", list(map(swiss, range(200))))
    return tmp_path


def test_a_script_needs_no_main_guard_and_a_spawned_daemon_may_read(folder):
    script = """
import multiprocessing
multiprocessing.set_start_method("spawn", force=True)
if __name__ == "__main__":
    child = multiprocessing.Process(daemon=True)  # which runs this file again, up to here
    child.start()
    child.join()
"""
    write(folder / "script.py", SMALL_PARTS + READ + script)
    assert python("script.py", cwd=folder).stdout.split() == ["200", "200"]


def test_a_notebook_may_read(folder):
    book = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(SMALL_PARTS + READ)])
    NotebookClient(book, resources={"metadata": {"path": folder}}).execute()
    assert book.cells[0].outputs[0].text == "200\n"


def test_ctrl_c_ends_all_workers_and_leaves_no_copy(folder, monkeypatch):
    script = """
import os, runpy, time
from traceio.common import workers
from traceio.parse import jsonbatches

def endless(*_):
    os.write(1, b"parsing\\n")
    while True:
        workers.check()
        time.sleep(0.01)

jsonbatches._parse_part = endless
runpy.run_module("traceio", run_name="__main__")
"""
    monkeypatch.setenv("DATASYS_TRACE_CACHE", str(folder / "cache"))
    command = [sys.executable, "-c", SMALL_PARTS + script, "check", "t.jsonl", "--jobs", "3"]
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert [process.stdout.readline() for _ in range(3)] == [b"parsing\n"] * 3
            process.send_signal(signal.SIGINT)
            assert (process.communicate(timeout=60)[1].strip(), process.returncode) == (b"Interrupted.", 130)
        finally:
            process.kill()
    assert not [path for path in (folder / "cache").rglob("*") if path.is_file()]
