"""The start-up hook, in fresh processes."""

import shutil

from tests.traceio.processes import python


def test_the_bare_call_works_in_any_folder_and_other_names_are_untouched(tmp_path, samples):
    (tmp_path / "rows.csv").write_text("a\n1\n")
    code = """
import sys
from datasets import get_dataset_config_names, load_dataset
assert load_dataset("csv", data_files="rows.csv", split="train").to_list() == [{"a": 1}]
try:
    load_dataset("someone/datasys_trace")
except ConnectionError:
    print("went to the Hub")
assert "traceio" not in sys.modules and "datasys_trace" not in sys.modules
assert type(sys.modules["datasets.load"].__loader__).__name__ == "SourceFileLoader"
print(get_dataset_config_names("datasys_trace")[1], len(load_dataset("datasys_trace", split="train")))
"""
    rows = len((samples / "trace.jsonl").read_text().splitlines())
    done = python("-c", code, cwd=tmp_path, DATASYS_TRACE_DIR=samples)
    assert done.stdout == f"went to the Hub\nqwen3-32b-buckets {rows}\n"


def test_the_hook_imports_nothing(tmp_path, samples):
    code = "import os, sys; before = set(sys.modules); import _datasys_trace_hook as h; h.watch();"
    done = python(
        "-S", "-c", code + "print(set(sys.modules) - before)", cwd=tmp_path, PYTHONPATH=samples.parent
    )
    assert done.stdout == "{'_datasys_trace_hook'}\n"


def test_switched_off_the_name_needs_an_import(tmp_path):
    code = """
import sys
assert not any("datasys" in type(finder).__module__ for finder in sys.meta_path)
from datasets import get_dataset_config_names, load_dataset_builder
try:
    load_dataset_builder("datasys_trace")
except ConnectionError:
    print("unknown")
import datasys_trace
print(load_dataset_builder("datasys_trace").config.name, get_dataset_config_names("datasys_trace")[0])
"""
    assert python("-c", code, cwd=tmp_path, DATASYS_TRACE_HOOK=0).stdout == "unknown\ntrace trace\n"


def test_a_users_own_package_named_datasets_is_left_alone(tmp_path):
    (tmp_path / "datasets").mkdir()
    (tmp_path / "datasets/__init__.py").write_text("")
    (tmp_path / "datasets/load.py").write_text("answer = 42")
    done = python("-c", "import datasets.load; print(datasets.load.answer)", cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("42\n", "")


def test_python_starts_quietly_where_the_hook_is_missing_or_broken(tmp_path, samples):
    shutil.copy(samples.parent / "datasys_trace.pth", tmp_path)
    code = "import site; site.addsitedir('.')"
    assert python("-S", "-c", code, cwd=tmp_path).stderr == ""
    (tmp_path / "_datasys_trace_hook.py").write_text("print('ran'); raise RuntimeError")
    done = python("-S", "-c", code, cwd=tmp_path)
    assert (done.stdout, done.stderr) == ("ran\n", "")
