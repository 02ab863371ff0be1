"""What the user asks of a plan, checked before anything is simulated."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import Any

from analysis.routing.rules import MOST_REPLICAS, ROUTERS
from traceio.common.durations import with_unit
from traceio.common.errors import TraceError
from traceio.common.scalars import make_plain
from tracesim.planning.trial import Goal
from tracesim.profile import Profile, check_gpus, flag_of
from tracesim.slo import Slo, Written, parse_slo

Named = Profile | str | os.PathLike[str]

USUAL_MOST = 1000
_SET_BY_PLAN = {"replicas": "max_replicas", "concurrency": "speed", "goodput": "slo"}


@dataclass(frozen=True, kw_only=True)
class PlanQuestion:
    """Each field is the command's option of the same name. `options` are those shared with `simulate`."""

    profile: Named | Sequence[Named]
    slo: Slo | Written
    window: str | float | timedelta | None = None
    router: str | list[str] | None = None
    gpu_price: float | list[float] | None = None
    gpus_per_replica: int | list[int] | None = None
    max_replicas: int = USUAL_MOST
    step_error: float | None = None
    over_context: str = "skip"
    allow_backlog: bool = False
    tokenizer: str | os.PathLike[str] | None = None
    options: dict[str, Any]

    def __post_init__(self) -> None:
        make_plain(self)
        if not self.profiles:
            raise TraceError("A plan needs a --profile, such as h100-qwen3-32b.")
        for name in self.options.keys() & _SET_BY_PLAN.keys():
            raise TraceError(f"A plan takes no {name}. Use {_SET_BY_PLAN[name]}.")
        for router in set(self.routers) - set(ROUTERS):
            raise TraceError(f"There is no router {router!r}. Choose from {', '.join(ROUTERS)}.")
        for price in self.each("gpu_price"):
            if price is not None and not _within(price, 1e-6, 1e9):
                raise TraceError(f"--gpu-price is for one GPU and hour, and must be above 0, not {price!r}.")
        for gpus in self.each("gpus_per_replica"):
            check_gpus(gpus)
        if type(self.max_replicas) is not int or not 1 <= self.max_replicas <= MOST_REPLICAS:
            raise TraceError(
                f"--max-replicas must be a whole number from 1 to {MOST_REPLICAS:,}, not "
                f"{self.max_replicas!r}."
            )
        if self.step_error is not None and not _within(self.step_error, 0, 0.5):
            raise TraceError(f"--step-error is a share from 0 to 0.5, such as 0.1, not {self.step_error!r}.")
        if self.over_context not in ("skip", "clip", "exclude"):
            raise TraceError(f"--over-context must be skip, clip or exclude, not {self.over_context!r}.")
        _ = self.goal

    @cached_property
    def goal(self) -> Goal:
        return Goal(parse_slo(self.slo), _window_s(self.window), bool(self.allow_backlog))

    @property
    def profiles(self) -> list[Named]:
        return _listed(self.profile)

    @property
    def routers(self) -> list[str]:
        """Those that the user named."""
        return list(
            dict.fromkeys(name.strip() for names in _listed(self.router) for name in str(names).split(","))
        )

    def each(self, name: str) -> list[Any]:
        """An option's value for each profile."""
        values, count = _listed(getattr(self, name)) or [None], len(self.profiles)
        if len(values) not in (1, count):
            raise TraceError(
                f"Give {flag_of(name)} once, or once for each --profile in their order: "
                f"there are {len(values)} for {count}."
            )
        return values if len(values) == count else values * count


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _within(value: object, least: float, most: float) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and least <= value <= most


def _window_s(window: str | float | timedelta | None) -> float | None:
    if window is None:
        return None
    given = window.total_seconds() if isinstance(window, timedelta) else window
    seconds = (with_unit(given) or 0) if isinstance(given, str) else given
    if not _within(seconds, 1, 1e9):
        raise TraceError(f"--window must be a second or more, with its unit, as 10m or 1h, not {window!r}.")
    return float(seconds)
