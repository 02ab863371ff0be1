"""Lets `load_dataset` find the name `datasys_trace`, as `datasets` no longer runs loading scripts.

`datasys_trace.pth` calls `watch` at every start of Python, so this file imports only what is loaded by then.
Setting DATASYS_TRACE_HOOK=0 turns that off; `import datasys_trace` then registers the name.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

NAME = "datasys_trace"


def watch() -> None:
    """Call `register` as soon as `datasets` has been imported."""
    if os.environ.get("DATASYS_TRACE_HOOK", "").lower() in ("0", "off", "false", "no"):
        return
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    register()


def register() -> None:
    """Answer our one name in the function that maps names to builders. Each module holds its own copy."""
    for name in ("datasets.load", "datasets.inspect"):
        module: Any = sys.modules.get(name)
        original = getattr(module, "dataset_module_factory", None)
        if original is not None and not hasattr(original, "answers_datasys_trace"):
            module.dataset_module_factory = _answering(original)


def _answering(original: "Any") -> "Any":
    import functools

    @functools.wraps(original)
    def factory(path: str, *args: "Any", **kwargs: "Any") -> "Any":
        if path != NAME:
            return original(path, *args, **kwargs)
        return sys.modules["datasets.load"].DatasetModule(module_path=NAME, hash=None, builder_kwargs={})

    factory.answers_datasys_trace = True  # type: ignore[attr-defined]
    return factory


class _Finder:
    """Leaves the finding to the other finders, and only looks on while `datasets.load` is run."""

    asking = False  # another tool's finder may pass the question back to us

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if name != "datasets.load" or self.asking:
            return None
        self.asking = True
        try:
            for finder in sys.meta_path:
                spec: Any = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
                if spec is not None:
                    if hasattr(spec.loader, "exec_module"):
                        spec.loader = _Loader(spec.loader)
                    return spec
            return None
        finally:
            self.asking = False


class _Loader:
    def __init__(self, loader: "Any"):
        self.loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self.loader, name)

    def exec_module(self, module: "Any") -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        try:  # noqa: SIM105
            register()
        except Exception:
            pass  # a `datasets` that we do not understand must still work for every other name
