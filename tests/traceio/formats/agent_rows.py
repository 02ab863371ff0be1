"""Writing records, and looking at the turns that they become."""

import json

import polars as pl

import analysis
import traceio


def written(path, *records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def column(trace, name):
    return trace.requests.collect()[name].to_list()


def turns(trace):
    """Id -> (arrival in seconds, after, think_s)."""
    rows = trace.requests.select("id", pl.col("arrival").dt.epoch("ms"), "after", "think_s").collect()
    return {id: (ms / 1000, *rest) for id, ms, *rest in rows.iter_rows()}


def totals(trace):
    sums = pl.col("input_tokens", "cached_tokens", "output_tokens").sum()
    return (
        trace.requests.select(sums, requests=pl.len(), sessions=pl.n_unique("session"))
        .collect()
        .to_dicts()[0]
    )


def hits(trace):
    """Blocks hit and all blocks, over every model."""
    table = analysis.reuse(trace)
    return table["prefix_hits"].sum(), trace.requests.select(
        pl.col("block_ids").list.len().sum()
    ).collect().item()


def reader(folder):
    return lambda *records, **options: traceio.read(
        written(folder / "t.jsonl", *records), cache=False, **options
    )
