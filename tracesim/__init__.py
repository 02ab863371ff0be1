"""Simulate vLLM on a trace, from a profile of a real card."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tracesim.calibration.calibrate import calibrate
    from tracesim.planning.plan import plan
    from tracesim.simulation.simulate import simulate
    from tracesim.sweeping.sweep import sweep

__all__ = ["calibrate", "plan", "simulate", "sweep"]

# Names load on first use, so that a command pays only for what it runs.
_HOMES = {
    "calibrate": "calibration.calibrate",
    "plan": "planning.plan",
    "simulate": "simulation.simulate",
    "sweep": "sweeping.sweep",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tracesim' has no attribute {name!r}")
    return getattr(import_module(f"tracesim.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
