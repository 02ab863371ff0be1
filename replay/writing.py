"""A run folder from a requests table and a few facts, whoever made them."""

from collections.abc import Iterable
from pathlib import Path

import polars as pl

from replay.results.facts import RunFacts
from replay.results.measure import measure
from replay.results.notes import notes
from replay.results.table import TableWriter
from replay.store.folder import REQUESTS, Run, save_summary


def write_run(folder: Path, batches: Iterable[pl.DataFrame], facts: RunFacts, page: bool = True) -> Run:
    """Write requests.parquet, summary.json and report.html. `store.folder.claim` says where that is allowed.

    `batches` are the table in one piece or more, with a row for each chosen request. Of `table.COLUMNS`,
    those that they lack are null, and `cause` and `max_gap_ms` are worked out. Other columns are kept.
    """
    folder.mkdir(parents=True, exist_ok=True)
    writer = TableWriter(facts)
    writer.write(folder / REQUESTS, batches)
    summary = measure(pl.scan_parquet(folder / REQUESTS, glob=False), writer, facts)
    summary.notes = notes(summary, facts)
    run = save_summary(folder, summary)
    if page:
        write_report(run)
    return run


def write_report(run: Run) -> None:
    from replay.report.page import write_report as draw  # it brings matplotlib

    draw(run)
