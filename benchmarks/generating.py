"""Batch generation: memory stays flat from 2,000 rows to 20,000, and every row gets its own answer.

python -m benchmarks.generating [--rows 20000] [--url URL] [-- ARGUMENTS OF replay.generate]

The prompts are synthetic. Without --url the loopback server answers, so the rate is the client's ceiling.
"""

import json
import random
import sys
from contextlib import ExitStack
from pathlib import Path

import click
import pyarrow.parquet as pq

from benchmarks.harness import Measured, Results, measure, scratch
from fakeserver.loopback import Loopback

WORDS = ("river", "stone", "cloud", "maple", "tiger", "piano", "orbit", "lemon")
FLAT = 1.15


def length(number: int, words: int) -> int:
    """Lengths cycle, so that the loopback server's count of words tells whose answer a row holds."""
    return words + number % min(words, 97)


def write_prompts(path: Path, rows: int, words: int) -> None:
    choose = random.Random(0).choices
    with path.open("w") as file:
        for number in range(rows):
            text = " ".join(choose(WORDS, k=length(number, words)))
            print(json.dumps({"number": number, "messages": [{"role": "user", "content": text}]}), file=file)


def generate(folder: Path, rows: int, words: int, arguments: list[object]) -> tuple[Measured, Path]:
    source, out = folder / f"{rows}.jsonl", folder / f"out-{rows}"
    write_prompts(source, rows, words)
    return measure([sys.executable, "-m", "replay.generate", source, out, "--json", *arguments]), out


@click.command(help=__doc__)
@click.option("--rows", type=click.IntRange(min=10), default=20_000, help="The small run has a tenth.")
@click.option("--words", type=click.IntRange(min=2), default=1_000, help="The shortest prompt.")
@click.option("--max-tokens", default=512)
@click.option("--url", help="A real server instead of the loopback one.")
@click.argument("more", nargs=-1)
def main(rows: int, words: int, max_tokens: int, url: str | None, more: tuple[str, ...]) -> None:
    results = Results(f"replay.generate, synthetic prompts, on {url or 'the loopback server'}")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(scratch()))
        address = url or stack.enter_context(Loopback()).url
        arguments = ["--url", address, "--max-tokens", max_tokens, *more]
        peaks = []
        for size in (rows // 10, rows):
            run, out = generate(folder, size, words, arguments)
            summary = json.loads(run.stdout)
            peaks.append(run.peak_gb)
            results.show(f"{size:,} rows", run)
            results.show("  rows a second, start-up included", size / run.wall_s)
            results.show("  generated tokens a second", summary["tokens"]["completion"] / run.wall_s)
            table = pq.read_table(out / "data", columns=["number", "outputs"]).flatten()
            whole = table["number"].to_pylist() == list(range(size)) and summary["rows"]["ok"] == size
            if not url:
                whole &= table["outputs.prompt_tokens"].to_pylist() == [length(n, words) for n in range(size)]
            results.check("  every row answered, in source order", whole)
    results.at_most("peak memory, with ten times the rows", peaks[1] / peaks[0], FLAT)
    results.finish()


if __name__ == "__main__":
    main()
