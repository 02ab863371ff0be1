"""Kernels are kept between runs, and compiled again when anything that they are made of changes."""

import subprocess
import sys

FILES = {
    "shape.py": "from typing import NamedTuple\nclass Pair(NamedTuple):\n    one: int\n    two: int\n",
    "inner.py": "from traceio.common.jit import step\n@step\ndef scaled(n):\n    return 10 * n\n",
    "outer.py": "from inner import scaled\nfrom shape import Pair\nfrom traceio.common.jit import step\n"
    "@step\ndef first(pair):\n    return scaled(pair.one)\n",
    "main.py": "import shape\nfrom outer import first\nfrom traceio.common.jit import announce, kernel\n"
    "@kernel\ndef run(pair):\n    return first(pair)\n"
    "announce(run, 'Compiling.')\nprint(run(shape.Pair(1, 2)))\n",
}


def test_a_kernel_says_when_it_compiles_and_follows_the_files_that_it_borrows_from(tmp_path):
    def run():
        done = subprocess.run([sys.executable, "-B", tmp_path / "main.py"], capture_output=True, text=True)
        return done.stdout, done.stderr

    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    assert [run(), run()] == [("10\n", "Compiling.\n"), ("10\n", "")]
    (tmp_path / "inner.py").write_text(FILES["inner.py"].replace("10", "30"))
    assert run() == ("30\n", "Compiling.\n")
    (tmp_path / "shape.py").write_text(FILES["shape.py"].replace("one: int\n    two", "two: int\n    one"))
    assert run() == ("60\n", "Compiling.\n")
