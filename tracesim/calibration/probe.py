"""The probe: a few short replays, each of which shows some terms of the step time and hides the others.

A pilot measures the server's pace, and each scene is then sized to its share of the time allowed.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import polars as pl

import traceio
from traceio.common.errors import TraceError
from traceio.trace import Trace
from tracesim.calibration.observed import most_at_once
from tracesim.steptime import MOST_STREAMED

_LADDER = (16, 256, 1024, 64, 512, 2048, 128, 384, 768, 192, 1536, 320, 640, 96, 448, 32)
_MOST_SEQS = 512  # more streams than this measure the front end and the client, not the card
_FRONT_S = 0.003  # a generous time for the front end to take a request in


@dataclass(frozen=True)
class Pace:
    """The server's limits, and the pilot's rough times for a step and for a prompt token."""

    block_size: int
    cache_tokens: int
    context: int
    max_seqs: int = _MOST_SEQS
    step_s: float = 0.0
    token_s: float = 0.0

    def prompt_s(self, tokens: int) -> float:
        """Attention about doubles a token's time at 60,000 tokens."""
        return max(1.5 * self.step_s, tokens * self.token_s * (1 + tokens / 60_000))

    @property
    def streams(self) -> int:
        """The most requests that may decode at once without measuring the front end."""
        counts = np.arange(1, min(self.max_seqs, _MOST_SEQS) + 1)
        return int((counts / np.hypot(self.step_s, counts * self.token_s) <= MOST_STREAMED).sum())

    def steps(self, seconds: float, least: int = 4) -> int:
        """An output that lasts about this long, and leaves half the context for a prompt."""
        return int(np.clip(seconds / self.step_s, least, self.context // 2))


@dataclass
class Scene:
    name: str
    block_size: int
    one_at_a_time: bool = False
    fitted: bool = True
    rows: list[tuple[float, int, int, list[int]]] = field(default_factory=list)
    _fresh: Iterator[int] = field(default_factory=itertools.count)

    def add(self, at_s: float, prompt: int, output: int, prefix: list[int] | None = None) -> list[int]:
        """A request whose prompt begins with these ids. Gives the ids of its whole blocks."""
        ids = (prefix or [])[: prompt // self.block_size]
        ids += itertools.islice(self._fresh, math.ceil(prompt / self.block_size) - len(ids))
        self.rows.append((at_s, prompt, output, ids))
        return ids[: prompt // self.block_size]

    def trace(self) -> Trace:
        rows = pl.DataFrame(
            self.rows, ["arrival_s", "input_tokens", "output_tokens", "block_ids"], orient="row"
        )
        rows = rows.with_columns(pl.col("arrival_s").cast(pl.Float64).round(6))
        return replace(
            traceio.read(rows, block_size=self.block_size), name=f"probe: {self.name}", synthetic=True
        )


Send = Callable[[Scene], pl.DataFrame]  # replays a scene, and gives its requests table


def probe(pace: Pace, max_seqs: int | None, seconds: float, send: Send) -> int | None:
    """Gives the limit on sequences, if it was known or is found. The pilot also warms the server up."""
    pilot, length = Scene("pilot", pace.block_size, True, fitted=False), min(512, pace.context // 2)
    for prompt, output in ((16, 4), (length, 2), (16, 8), (length, 1)):
        pilot.add(0, prompt, output)
    times = send(pilot).select("ttft_ms", "tpot_ms").to_numpy() / 1000
    if not np.isfinite([times[2, 1], times[3, 0]]).all():
        raise TraceError("The server's replies were not streamed token by token, so they cannot be timed.")
    pace = replace(pace, step_s=max(times[2, 1], 1e-3), token_s=times[3, 0] / length)
    max_seqs = max_seqs or _count_seats(pace, seconds / 25, send)
    pace = replace(pace, max_seqs=max_seqs or _MOST_SEQS)
    rows = send(replace(_ladder(pace, seconds / 50), name="pace", fitted=False))
    per_token_s = (rows["ttft_ms"] / rows["sent_input"] / 1000).to_numpy()
    pace = replace(pace, token_s=float(np.nanmin([pace.token_s, *per_token_s])))
    # The ladder sets the curve, so it comes last: a card that has rested reads prompts a few percent faster.
    for scene, share in (
        (_long, 0.2),
        (_crowd, 0.1),
        (_full, 0.2),
        (_shared, 0.12),
        (_mix, 0.28),
        (_ladder, 0.1),
    ):
        send(scene(pace, share * seconds))
    return max_seqs


def _count_seats(pace: Pace, seconds: float, send: Send) -> int | None:
    """Ever more requests at once, each long enough to meet the last, until some must wait for a seat."""
    for count in (8, 32, 128, 288, _MOST_SEQS + 32):
        start_s = count * (_FRONT_S + pace.token_s)
        output = pace.steps(1.5 * start_s) + 8
        if start_s > seconds or count * (output + 2 * pace.block_size) > pace.cache_tokens:
            break
        scene = Scene("seats", pace.block_size, fitted=False)
        for _ in range(count):
            scene.add(0, 1, output)
        rows = send(scene)
        if (peak := most_at_once(rows)) < count:
            # Past a limit, none begins until one ends. Behind a slow front end, they begin all the while.
            firsts = (rows["sent_s"] * 1000 + rows["ttft_ms"]).sort()
            pause_ms = firsts[peak] - firsts[peak - 1]
            return peak if pause_ms > 4000 * pace.step_s else None
    return None


def _ladder(pace: Pace, seconds: float) -> Scene:
    """Short prompts alone, each several times: the curve, with no other request to wait for."""
    scene = Scene("ladder", pace.block_size, True)
    for prompt in _LADDER * 5:
        cost_s = pace.prompt_s(prompt) + pace.step_s
        if prompt + 2 <= pace.context and (cost_s <= seconds or not scene.rows):
            scene.add(0, prompt, 2)
            seconds -= cost_s
    return scene


def _long(pace: Pace, seconds: float) -> Scene:
    """Long prompts alone, then more tokens behind them: attention, and reading one long context."""
    scene, longest = Scene("long", pace.block_size, True), pace.context
    output = min(pace.steps(seconds / 40), pace.context // 8, 48)
    while longest > 64 and (pace.prompt_s(longest) > seconds / 3 or 1.1 * longest + output > pace.context):
        longest = int(longest * 0.9)
    for prompt in (longest, longest // 2, longest // 4, longest // 8):
        prefix = scene.add(0, prompt, output)
        for more in (prompt // 256, prompt // 16):
            scene.add(0, prompt + max(more, 1), 4, prefix)
    return scene


def _crowd(pace: Pace, seconds: float) -> Scene:
    """A batch that grows to the limit and shrinks again, with little context: the cost of each sequence."""
    scene, output = Scene("crowd", pace.block_size), min(pace.steps(seconds / 3), 300)
    count = min(pace.streams, 0.8 * pace.cache_tokens / (output + 32), seconds / 64 / pace.token_s)
    for number in range(max(int(count), 2)):
        scene.add(number / count * output * pace.step_s / 2, 16, output)
    return scene


def _full(pace: Pace, seconds: float) -> Scene:
    """Prompts at once until the cache is nearly full, then decoding: sustained prefill, and context."""
    scene, output = Scene("full", pace.block_size), pace.steps(seconds / 4)
    tokens = min(0.7 * pace.cache_tokens, 0.5 * seconds / pace.token_s)
    count = int(np.clip(tokens / 1500, 2, max(min(pace.streams - 2, 64), 2)))
    output = int(np.clip(0.15 * pace.cache_tokens / count, 4, output))
    prompt = int(np.clip(tokens / count, 16, pace.context - output))
    for number in range(count):
        scene.add(0, prompt, max(output * (count + number) // (2 * count), 2))
    _interrupt(scene, pace, count * pace.prompt_s(prompt) + output * pace.step_s / 4, output // 2)
    return scene


def _shared(pace: Pace, seconds: float) -> Scene:
    """Many requests behind one prefix: how much cheaper its further readers are."""
    scene, output = Scene("shared", pace.block_size), min(pace.steps(seconds / 3), 400)
    length = int(np.clip(0.1 * seconds / pace.token_s, 32, min(3000, pace.context - output - 32)))
    count = min(
        pace.streams - 2,
        64,
        (0.8 * pace.cache_tokens - length) / (output + 32),
        seconds / 200 / pace.token_s,
    )
    prefix, start_s = scene.add(0, length, 2), pace.prompt_s(length) + 2 * pace.step_s
    gap_s = max(pace.step_s / 2, 4 * _FRONT_S)  # closer ones, with their long prompts, queue in the front end
    for number in range(max(int(count), 2)):
        scene.add(start_s + number * gap_s, length + 16, output, prefix)
    _interrupt(scene, pace, start_s + output * pace.step_s * 0.7, output // 2)
    return scene


def _interrupt(scene: Scene, pace: Pace, at_s: float, steps: int) -> None:
    """Short prompts among requests that decode, for about this many steps."""
    for prompt in itertools.islice(itertools.cycle((48, 200, 600, 100, 400, 1200)), steps // 10):
        if prompt + 2 <= pace.context and pace.prompt_s(prompt) < 10 * pace.step_s:
            scene.add(at_s, prompt, 2)
            at_s += pace.prompt_s(prompt) + 7.3 * pace.step_s


def _mix(pace: Pace, seconds: float) -> Scene:
    """Random arrivals whose prompts take half the card's time: all the terms together, as in service."""
    scene, random, at_s = Scene("mix", pace.block_size), np.random.default_rng(0), 0.0
    usual = float(np.clip(seconds / 100 / pace.token_s, 16, min(500, pace.context / 8)))
    gap_s = 2 * pace.prompt_s(int(1.5 * usual))
    # Keep what runs at once well within the limits: near them, small errors grow large.
    running = min(0.6 * pace.streams, 0.25 * pace.cache_tokens / usual)
    output = min(pace.steps(min(seconds / 16, running * gap_s / 2.5)), pace.context // 4)
    while at_s < 0.75 * seconds or len(scene.rows) < 4:
        prompt = int(np.clip(random.lognormal(math.log(usual), 0.9), 8, pace.context // 2))
        scene.add(at_s, prompt, int(random.uniform(0.4, 1.6) * output) + 2)
        at_s += random.exponential(gap_s)
    return scene
