"""Join the plan and the journal into batches of the requests table."""

from array import array
from collections.abc import Iterator
from itertools import accumulate, islice
from typing import Any

import numpy as np
import polars as pl
from msgspec.structs import asdict, replace
from numpy.typing import NDArray

from replay.planning.bodies import Prompts
from replay.planning.plan import Plan, Row, rows_of
from replay.planning.rowfile import row_file
from replay.planning.workload import BATCH_ROWS
from replay.prompts.text import Count
from replay.results.evidence import features_of, omits_misses, restarted
from replay.results.facts import ReplicaFacts
from replay.results.prediction import Predictor
from replay.results.table import COLUMNS, planned_columns
from replay.store.records import History, Result
from replay.store.summary import ServerFacts
from replay.wire.published import Feature
from traceio.common.display import progress
from traceio.common.words import plural

_BATCHES_A_GROUP = 16
_BUNDLED = 1.5  # tokens a chunk; vLLM merges a few chunks when its engine gets ahead


class Journalled:
    def __init__(self, plan: Plan, prompts: Prompts, history: History) -> None:
        self._plan, self._prompts, self._history = plan, prompts, history
        shares = prompts.as_chat or plan.facts.without_block_ids < plan.facts.requests
        self._by_workers = any(part.end and part.end.workers for part in history.parts)
        self._order = _send_order(plan, history) if (plan.turns or self._by_workers) and shares else None
        tokens = plan.facts.input_tokens + plan.facts.output_tokens
        self.predictor = Predictor(history, shares, tokens, self._order)
        self._predicted: NDArray[np.int32] | None = None  # by row, where they left in another order
        self._part_starts = [0.0, *accumulate(part.duration_s for part in history.parts)]
        self._omits_misses = [list(map(omits_misses, part.shares)) for part in history.parts]
        self._shares = [share for part in history.parts for share in part.shares]
        self._assumed_misses = self._bundled = 0
        self._salt_refused = False

    def server(self) -> ServerFacts:
        """The first replica's in the last part, with what any part showed of it."""
        parts = self._history.parts
        found = {feature for share in self._shares for feature in features_of(share)}
        if any(part.start.others for part in parts):
            found.add(Feature.REPLICAS)
        hardware = next(filter(None, (part.start.server.hardware for part in reversed(parts))), None)
        return replace(parts[-1].start.server, features=[f for f in Feature if f in found], hardware=hardware)

    def replicas(self) -> list[ReplicaFacts]:
        """Each as it was in the last part that had one of its number. A lone server is not listed."""
        last = {number: one for part in self._history.parts for number, one in enumerate(part.shares)}
        found = [ReplicaFacts(one.server.url, one.server.num_blocks, one.end.gone) for one in last.values()]
        return found if len(found) > 1 else []

    def notes(self) -> Iterator[str]:
        """What only the journal shows. These hold once the last batch is read."""
        if self._assumed_misses:
            yield (
                "This server counts cached tokens only where there are some, so "
                f"{plural(self._assumed_misses, 'response')} with no count had 0."
            )
        if self._bundled:
            yield (
                f"In {plural(self._bundled, 'response')} the chunks held several tokens each, and the server "
                "did not say how many were in the first. TPOT takes one, and is too low if there were more."
            )
        yield from self._losses()
        unlike = {(one.server.version, one.server.block_size) for one in self._history.parts[-1].shares}
        if len(unlike) > 1:
            yield "The replicas differ in version or block size, and the server's facts are the first's."
        if self._salt_refused:
            yield "The server refuses the field cache_salt. --shared-cache sends none."
        if resent := int(self._history.resent.sum()):
            yield f"--resume sent {plural(resent, 'failed request')} again; only the later results count."
        if any(map(restarted, self._shares)):
            yield (
                "The server dropped connections and its /metrics totals are below ours: it restarted, "
                "unless several replicas share the address."
            )

    def _losses(self) -> Iterator[str]:
        """Where the figures are not those of one whole fleet. These outlast a resume."""
        parts = self._history.parts
        for part in parts:
            gone = [(number, one) for number, one in enumerate(part.shares) if one.end.gone]
            for number, one in gone if len(gone) < len(part.shares) else ():
                yield (
                    f"Replica {number} at {one.server.url} went away: {one.end.gone}. The others took its "
                    "share from then on, so these figures are partly those of a smaller fleet."
                )
        if len({len(part.shares) for part in parts}) > 1:
            counts = " and then ".join(str(len(part.shares)) for part in parts)
            yield f"The parts of the run had {counts} replicas. Totals by replica go by place in the list."

    def batches(self) -> Iterator[pl.DataFrame]:
        batches, after_failed = self._plan.batches(), self._after_failed()
        if self._order is not None:
            self._predicted = self._predict_in(self._order)
        while group := list(islice(batches, _BATCHES_A_GROUP)):
            planned = pl.concat(group, rechunk=True)
            rows = self._joined(planned)
            yield rows if after_failed is None else rows.with_columns(after_failed.gather(planned["number"]))

    def _after_failed(self) -> pl.Series | None:
        if not self._plan.turns:
            return None
        marks = self._plan.to_send()
        marks[marks] = self._plan.turns.following(self._history.failed[marks])
        return pl.Series("after_failed", marks & (self._history.part >= 0))

    def _predict_in(self, order: NDArray[np.intp]) -> NDArray[np.int32]:
        """-1 where there is no prediction."""
        to_send = self._plan.to_send()
        predicted, places = np.full(len(to_send), -1, np.int32), np.cumsum(to_send) - 1
        with row_file(self._plan.rows(to_send)) as row_at, progress("Predicting", len(order)) as advance:
            for numbers in np.array_split(order, -(-len(order) // BATCH_ROWS)):
                for number, result in zip(numbers, self._history.results(numbers), strict=True):
                    cached = self._predict(row_at(places[number]), result, Count())
                    predicted[number] = -1 if cached is None else cached
                advance(len(numbers))
        return predicted

    def _joined(self, planned: pl.DataFrame) -> pl.DataFrame:
        measured, gaps_us, sizes = [], array("q"), []
        results = self._history.results(planned["number"].to_numpy())
        for row, skip, result in zip(rows_of(planned), planned["skip"].to_list(), results, strict=True):
            measured.append({} if skip else self._measure(row, result))
            streamed = result.gaps_us if result and not result.error and result.first_s is not None else None
            gaps_us.fromlist(streamed or [])
            sizes.append(None if streamed is None else len(streamed))
        rows = planned_columns(planned, self._plan.workload.trace)
        schema = {name: dtype for name, dtype in COLUMNS.items() if name not in rows.columns}
        if self._by_workers:
            schema["worker"] = pl.Int64
        sent = pl.col("part").is_not_null()
        outcome = pl.when(pl.col("error").is_null()).then(pl.lit("ok")).otherwise(pl.lit("failed"))
        return rows.hstack(pl.from_dicts(measured, schema)).with_columns(
            status=pl.when(sent).then(outcome).otherwise("status"),
            sent_input=pl.when(sent).then(pl.col("length") + pl.sum_horizontal("template_overhead", "drift")),
            gaps_ms=_lists(np.asarray(gaps_us, np.int64) / 1000, sizes),
        )

    def _predict(self, row: Row, result: Result | None, count: Count) -> int | None:
        if self._predicted is not None:
            return None if (cached := self._predicted.item(row.number)) < 0 else cached
        return self.predictor.predict(
            row.number, result, lambda: self._prompts.as_cached(row, count.ids or None)
        )

    def _measure(self, row: Row, result: Result | None) -> dict[str, Any]:
        written = result is not None and self._prompts.as_chat and row.body is None
        count = self._prompts.count(row) if written else Count()
        predicted = self._predict(row, result, count)
        if result is None:
            return {}
        part = int(self._history.part[row.number])
        self._salt_refused |= result.fault == "refused" and "cache_salt" in (result.error or "")
        cached = result.cached_tokens
        if (
            cached is None
            and self._omits_misses[part][result.replica]
            and result.prompt_tokens
            and result.error is None
        ):
            cached = 0
            self._assumed_misses += 1
        if result.gaps_us and not result.first_tokens and result.error is None:
            self._bundled += (result.completion_tokens or 0) > _BUNDLED * (len(result.gaps_us) + 1)
        values = asdict(result) | {  # those that are no column are passed over
            "real_input": result.prompt_tokens,
            "real_output": result.completion_tokens,
            "real_cached": cached,
            "predicted_cached": predicted,
            "template_overhead": count.template_overhead,
            "drift": count.drift,
            "part": part,
            "sent_s": self._part_starts[part] + result.sent_s if result.timed else None,
            **_timings_ms(result),
        }
        if result.error is None and (constraint := self._prompts.constraint(row)):
            values |= constraint.check(result.text, result.finish_reason)._asdict()
        return values


def _send_order(plan: Plan, history: History) -> NDArray[np.intp]:
    """Nothing says when a request that was cut off had left, so those of later parts, or of none, lead."""
    rows = np.flatnonzero(plan.to_send())
    part = np.where(history.part[rows] < 0, len(history.parts), history.part[rows])
    return rows[np.lexsort((history.sent_s[rows], -part))]


def _timings_ms(result: Result) -> dict[str, float]:
    """A failed request has a lag only."""
    times = {} if result.due_s is None else {"lag_ms": (result.sent_s - result.due_s) * 1000}
    if result.error is not None or not result.timed:
        return times
    times["latency_ms"] = (result.end_s - result.sent_s) * 1000
    if result.first_s is not None and result.last_s is not None:
        times["ttft_ms"] = (result.first_s - result.sent_s) * 1000
        later_tokens = (result.completion_tokens or 0) - (result.first_tokens or 1)
        if later_tokens > 0 and result.gaps_us:  # a lone chunk says nothing of the pace
            times["tpot_ms"] = (result.last_s - result.first_s) * 1000 / later_tokens
    return times


def _lists(values: np.ndarray, sizes: list[int | None]) -> pl.Series:
    """Cut `values` into one list a row, without making a Series of each."""
    import pyarrow as pa

    offsets = pl.Series([0, *sizes], dtype=pl.Int64).fill_null(0).cum_sum().to_arrow()
    missing = pl.Series([size is None for size in sizes]).to_arrow()
    return pl.Series(pa.LargeListArray.from_arrays(offsets, pl.Series(values).to_arrow(), mask=missing))
