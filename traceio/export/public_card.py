"""The card of a published trace: what its columns mean, what was taken out, and what it can still reveal."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from traceio.common.words import plural
from traceio.export.anonymous import COLUMNS
from traceio.export.card import Exported, credit, example, front_matter
from traceio.formats.turns import EARLIEST
from traceio.formats.weka import NO_CLOCK
from traceio.trace import Trace

CONFIG = "trace"
GUESSABLE_BELOW = 8  # tokens in a block


@dataclass(frozen=True)
class Release:
    name: str
    licence: str
    config: Exported
    columns: Sequence[str]
    trace: Trace
    masked: int
    shifted: bool
    step_s: float | None

    def card(self) -> str:
        title, licence = (json.dumps(text, ensure_ascii=False) for text in (self.name, self.licence))
        heading = re.sub(r"[\\`*_\[\]<>&#~$|!]", lambda mark: f"&#{ord(mark[0])};", self.name)
        table = "\n".join(f"| `{name}` | {COLUMNS[name]} |" for name in self.columns)
        return f"""{front_matter(title, licence, {CONFIG: self.config.pattern}, CONFIG)}
# {heading}

{self.config.content()}
It has {plural(self.config.rows, "row")} in arrival order, under the licence `{self.licence}`.

{example(CONFIG)}

With datasys-trace, `traceio.read("path/to/this/folder")` opens it for analysis, simulation and replay.

| Column | Meaning |
|---|---|
{table}

Unknown values are null.

## What was changed

{"".join(f"- {line}{chr(10)}" for line in self._changes())}
## What it can still reveal

This is not a guarantee of anonymity.

{"".join(f"- {line}{chr(10)}" for line in self._risks())}{credit([self.config])}"""

    def _changes(self) -> Iterator[str]:
        if self.trace.derived:
            yield "**It is derived, not recorded:** `datasys-trace reshape` made it from other traffic."
        yield "It holds no prompt, no response and no column but those above."
        yield "Every id is a count. None is a hash, so none can be checked against a guessed text or name."
        if self.masked:
            yield f"{plural(self.masked, 'model name')} became `masked-` and a number."
        if not self.trace.timed:
            yield "The source has no times: every `arrival` is the start of 1970."
        elif self.shifted or self.trace.relative_clock:
            yield "The clock is relative: `arrival` counts from the start of 1970, and dates mean nothing."
        if self.step_s:
            yield (
                f"Arrivals and think times are rounded down to multiples of {self.step_s:g} s, so gaps and "
                "bursts at that scale are not real. The order of rows and the latencies are exact."
            )
        # Other notes may quote the source.
        yield from (note for note in (NO_CLOCK, EARLIEST) if note in self.trace.quality.notes)
        if not self.trace.records_failures:
            yield "The source records no failures, so every `ok` is true."

    def _risks(self) -> Iterator[str]:
        yield (
            "**Lengths** are exact. Whoever knows a prompt's or an answer's length can look for its row, and "
            "unusual lengths or sampling parameters mark an application."
        )
        if self.trace.timed:
            yield (
                "**Times** show the service's load, speed and outages, and the working hours of its callers. "
                "Whoever sent a request can find it by its gaps and lengths, and so undo a clock's shift."
            )
        if "block_ids" in self.columns:
            size = self.trace.block_size or 0
            yield (
                f"**Shared prefixes** show, in blocks of {plural(size, 'token')}, which requests hold the "
                "same text, which links the turns of a conversation and the users of one system prompt. "
                "Whoever finds a request of their own learns the text of its blocks wherever else they occur."
            )
            if size < GUESSABLE_BELOW:
                yield "**Blocks this short** recur as words do, so their frequencies can give text away."
        if "cached_tokens" in self.columns:
            yield "**Cached counts** show how much of a prompt someone had sent before."
        if not {"session", "user", "after"}.isdisjoint(self.columns):
            yield "**Sessions, users and links** tie rows together: to recognise one is to recognise all."
        if "model" in self.columns:
            yield "**Model names** that are not masked, and the kind of log, say what the service runs."
