"""Simulate vLLM on a trace, from a profile of a real card."""

from typing import TYPE_CHECKING

from traceio.common.lazy import on_first_use

if TYPE_CHECKING:
    from tracesim.calibration.calibrate import calibrate
    from tracesim.planning.plan import plan
    from tracesim.simulation.simulate import simulate
    from tracesim.sweeping.sweep import sweep

__all__ = ["calibrate", "plan", "simulate", "sweep"]

__getattr__, __dir__ = on_first_use(
    __name__,
    calibrate="calibration.calibrate",
    plan="planning.plan",
    simulate="simulation.simulate",
    sweep="sweeping.sweep",
)
