"""What is public stays as it is, and imports run one way."""

import ast
import functools
import graphlib
import importlib
import inspect
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import click
import pytest

import _datasys_trace_cli

ROOT = Path(__file__).resolve().parent.parent
PUBLIC = ["datasys_trace", "traceio", "analysis", "analysis.plots", "replay", "replay.generate", "tracesim"]
MAY_IMPORT = {
    "traceio": set(),
    "datasys_trace": {"traceio"},
    "analysis": {"traceio"},
    "replay": {"traceio", "analysis"},
    "tracesim": {"traceio", "analysis", "replay"},
}
NOT_INSTALLED = {"benchmarks", "fakeserver", "tests"}
HEAVY = {"datasets", "matplotlib", "numba", "pandas", "torch", "transformers", "vllm"}


def parameters(function):
    """Names and kinds, with `=` after those that have a default."""
    if not inspect.isfunction(function):
        return ""
    signature = inspect.signature(function)
    bare = [
        parameter.replace(
            annotation=parameter.empty, default=parameter.empty if parameter.default is parameter.empty else 0
        )
        for parameter in signature.parameters.values()
        if not parameter.name.startswith("_") and parameter.name != "self"
    ]
    return str(inspect.Signature(bare)).replace("=0", "=")


def surface():
    for module in map(importlib.import_module, PUBLIC):
        for name in sorted(module.__all__):
            value = getattr(module, name)
            if inspect.isclass(value):
                yield f"class {module.__name__}.{name}"
                members = vars(value) | dict.fromkeys(getattr(value, "__dataclass_fields__", ()))
                for member in sorted(member for member in members if not member.startswith("_")):
                    yield f"  .{member}{parameters(members[member])}"
            else:
                yield f"{module.__name__}.{name}{parameters(value)}"
    yield from commands(_datasys_trace_cli._Verbs("datasys-trace"), "datasys-trace")


def commands(command, name):
    if isinstance(command, click.Group):
        context = click.Context(command)
        for verb in command.list_commands(context):
            yield from commands(command.get_command(context, verb), f"{name} {verb}")
    else:
        flags = (flag for option in command.params for flag in option.opts + option.secondary_opts)
        yield " ".join([name, *sorted(flag for flag in flags if flag.startswith("-"))])


def test_the_public_surface_is_the_listed_one():
    """Programs depend on every name in the list: add to it, and never take away."""
    assert list(surface()) == (ROOT / "tests/public.txt").read_text().splitlines()


def modules():
    """Our modules' files by dotted name. A folder's name stands for its `__init__.py`."""
    files = [
        file for part in MAY_IMPORT for file in [*ROOT.glob(f"{part}.py"), *ROOT.glob(f"{part}/**/*.py")]
    ]
    names = (".".join(file.relative_to(ROOT).with_suffix("").parts) for file in files)
    return {name.removesuffix(".__init__"): file for name, file in zip(names, files, strict=True)}


@functools.cache
def imports():
    """(importer, imported) pairs, those inside functions and those for types alone too."""
    files, pairs = modules(), set()
    for name, file in files.items():
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                pairs |= {(name, alias.name) for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import"
                inner = (f"{node.module}.{alias.name}" for alias in node.names)
                pairs |= {(name, module if module in files else node.module) for module in inner}
    return {pair for pair in pairs if pair[1].partition(".")[0] in {*MAY_IMPORT, *NOT_INSTALLED}}


@pytest.mark.parametrize("part", MAY_IMPORT)
def test_imports_run_one_way_between_packages(part):
    tops = {tuple(name.partition(".")[0] for name in pair) for pair in imports()}
    assert {imported for importer, imported in tops if importer == part} - {part} == MAY_IMPORT[part]


@pytest.mark.parametrize("depth", [2, 3], ids=["folders", "modules"])
def test_imports_run_one_way_inside_a_package(depth):
    order = graphlib.TopologicalSorter()
    for pair in imports():
        importer, imported = (".".join(name.split(".")[:depth]) for name in pair)
        if importer != imported:
            order.add(importer, imported)
    assert "traceio.trace" in list(order.static_order())  # a circle raises, and names its members


def test_no_two_classes_share_a_name():
    trees = (ast.parse(file.read_text()) for file in modules().values())
    names = Counter(node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and not name.startswith("_")] == []


def test_no_command_starts_with_a_heavy_import():
    modules = "traceio.cli.commands, analysis.cli.commands, replay.cli, replay.compare, replay.generate"
    modules += ", tracesim.cli"
    program = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "replay.cli" in loaded.stdout.split()
    assert HEAVY.isdisjoint(loaded.stdout.split())


def test_the_console_script_works_beside_a_users_own_analysis_py(samples, tmp_path):
    (tmp_path / "analysis.py").write_text("raise SystemExit('the wrong analysis')")
    command = [Path(sys.executable).with_name("datasys-trace"), "summary", samples / "trace.jsonl", "--json"]
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert '"latency_s"' in done.stdout, done.stderr
