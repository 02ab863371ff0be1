"""`bucketize`: its speed beside the tokenizer's own batch call, and its memory.

python -m benchmarks.bucketing speed [--tokens 5000000]
python -m benchmarks.bucketing memory [--tokens 1000000000] [--stand-in]

The logs are synthetic: random words, so nearly every block is new, which is the worst case for memory.
"""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click
import numpy as np

import traceio
from benchmarks.harness import Results, measure, scratch
from replay.backends.engine import TINY
from replay.prompts.text import ChatWriter
from traceio.text.tokenizer import Tokenizer, load_tokenizer

SHAPES = {"one message of 100 words": (1, 100), "9 messages of 200 words": (9, 200)}
LONG = (31, 1000)
BATCH_WORDS = 500_000
WORD_CHARACTERS = 7  # a little under the mean, with the space
STAND_IN = """
import runpy, numpy as np
from traceio.text.tokenizer import Tokenizer
draw = np.random.default_rng(0).integers
Tokenizer.encode_many = lambda self, texts, **_: [draw(2**16, size=len(t) // 4) for t in texts]
runpy.run_module("traceio", run_name="__main__")
"""


def chats(tokenizer: Tokenizer, tokens: int, turns: int, words: int) -> Iterator[list[dict[str, Any]]]:
    """Each word is one token."""
    writer, chance = ChatWriter(tokenizer), np.random.default_rng(0)
    for _ in range(-(-tokens // (turns * words))):
        texts = (writer.write(ids)["messages"][0] for ids in chance.choice(writer.word_ids, (turns, words)))
        yield [text | {"role": ("user", "assistant")[turn % 2]} for turn, text in enumerate(texts)]


def write_log(path: Path, conversations: Iterator[list[dict[str, Any]]]) -> Path:
    with path.open("w") as file:
        for number, messages in enumerate(conversations):
            print(json.dumps({"arrival_s": number, "messages": messages}), file=file)
    return path


@click.group(help=__doc__)
def main() -> None:
    pass


@main.command()
@click.option("--tokens", default=5_000_000)
def speed(tokens: int) -> None:
    results, tokenizer = Results(f"bucketize, synthetic chats, {TINY.name}"), load_tokenizer(TINY.name)
    for label, shape in SHAPES.items():
        with scratch() as folder:
            out = Path(folder, "trace.parquet")
            warm_up = write_log(Path(folder, "small.jsonl"), chats(tokenizer, 1, *shape))
            traceio.bucketize(traceio.read(warm_up, cache=False), out, tokenizer=TINY.name)  # the imports
            log = write_log(Path(folder, "log.jsonl"), chats(tokenizer, tokens, *shape))
            start = time.perf_counter()
            trace = traceio.bucketize(traceio.read(log, cache=False), out, tokenizer=TINY.name)
            ours_s = time.perf_counter() - start
            lengths = trace.requests.select("token_count").collect().to_series().to_list()

        texts = tokenizer.pretrained.apply_chat_template(
            list(chats(tokenizer, tokens, *shape)), add_generation_prompt=True, tokenize=False
        )
        theirs: list[int] = []
        step, start = BATCH_WORDS // (shape[0] * shape[1]), time.perf_counter()
        for at in range(0, len(texts), step):
            batch = tokenizer.pretrained(texts[at : at + step], add_special_tokens=False)
            theirs += map(len, batch["input_ids"])
        theirs_s = time.perf_counter() - start
        results.show(label, f"{sum(lengths):,} tokens")
        results.show("  the batch call, on text that is already rendered", f"{theirs_s:.1f} s")
        results.show("  bucketize, from the log to the written file", f"{ours_s:.1f} s")
        results.check("  the same lengths", lengths == theirs)
        results.at_least("  our speed over the batch call's", theirs_s / ours_s, 0.5)
    results.finish()


@main.command()
@click.option("--tokens", default=1_000_000_000)
@click.option("--stand-in", is_flag=True, help="Skip the tokenising: a random token for 4 characters.")
def memory(tokens: int, stand_in: bool) -> None:
    name = "a stand-in for the tokenizer" if stand_in else TINY.name
    results = Results(f"bucketize, synthetic chats of {LONG[0]} messages of {LONG[1]:,} words, {name}")
    with scratch() as folder:
        words = 4 * tokens // WORD_CHARACTERS if stand_in else tokens
        log = write_log(Path(folder, "log.jsonl"), chats(load_tokenizer(TINY.name), words, *LONG))
        program = ["-c", STAND_IN] if stand_in else ["-m", "traceio"]
        command = [sys.executable, *program, "bucketize", log, "--tokenizer", TINY.name, "--json"]
        run = measure([*command, "-o", Path(folder, "trace.parquet")], env={"DATASYS_TRACE_CACHE": folder})
        results.show(f"{json.loads(run.stdout)['tokens']:,} tokens, {log.stat().st_size / 1e9:.2f} GB", run)
    results.at_most("peak memory", run.peak_gb, 4, " GB")
    results.finish()


if __name__ == "__main__":
    main()
