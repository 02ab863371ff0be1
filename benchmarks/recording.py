"""Record runs of synthetic traffic on a real server, to score the simulator on.

    python -m benchmarks.recording URL FOLDER [--pace 3.5] [--seed 1] [--tokenizer NAME] [--dummy-weights]

Each run folder gets its trace beside it. A pace of 1 suits Qwen3-32B on an H100, for 45 s a run.
"""

import gzip
import json
import math
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import click
import numpy as np

import replay
import traceio
from tracesim.calibration.probe import Scene

_SECONDS, _BLOCK = 40, 16
Random = np.random.Generator


def _length(random: Random, median: float, spread: float, most: int) -> int:
    return int(np.clip(random.lognormal(math.log(median), spread), 4, most))


def bursts(scene: Scene, random: Random, pace: float) -> None:
    """Groups that come within half a second, behind one of three system prompts."""
    systems: dict[int, list[int]] = {}
    for at_s in np.cumsum(random.uniform(3, 7, _SECONDS // 5)):
        for delay_s in np.sort(random.uniform(0, 0.5, int(random.integers(8, 26) * pace))):
            system = int(random.choice([256, 640, 1200]))
            prompt, output = system + _length(random, 500, 0.9, 6000), _length(random, 90, 0.6, 400)
            ids = scene.add(at_s + delay_s - 3, prompt, output, systems.get(system))
            systems.setdefault(system, ids[: system // _BLOCK])


def long_prompts(scene: Scene, random: Random, pace: float) -> None:
    """Documents of 4,000 to 28,000 tokens, of which a third are asked about again."""
    at_s = 0.0
    documents: list[list[int]] = []
    while at_s < _SECONDS:
        output = _length(random, 70, 0.5, 200)
        if documents and random.random() < 1 / 3:
            ids = documents[-1]
            scene.add(at_s, len(ids) * _BLOCK + _length(random, 200, 0.7, 2000), output, ids)
        else:
            documents.append(scene.add(at_s, max(_length(random, 10_000, 0.55, 28_000), 4000), output))
        at_s += random.exponential(1.9 / pace)


def closed_loop(scene: Scene, random: Random, pace: float) -> None:
    for _ in range(int(190 * pace)):
        scene.add(0, _length(random, 600, 0.8, 5000), _length(random, 140, 0.6, 500))


_RUNS: dict[str, tuple[Callable[[Scene, Random, float], None], int | None]] = {
    "bursts": (bursts, None),
    "long-prompts": (long_prompts, None),
    "closed-loop": (closed_loop, 32),
}


@click.command()
@click.argument("url")
@click.argument("folder", type=Path)
@click.option("--pace", default=1.0)
@click.option("--seed", default=1)
@click.option("--tokenizer")
@click.option("--dummy-weights", is_flag=True)
def main(url: str, folder: Path, pace: float, seed: int, tokenizer: str | None, dummy_weights: bool) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, (fill, concurrency) in _RUNS.items():
        scene, trace = Scene(name, _BLOCK), folder / f"{name}.jsonl.gz"
        fill(scene, np.random.default_rng(seed), pace)
        with gzip.open(trace, "wt") as file:
            for at_s, prompt, output, ids in sorted(scene.rows, key=lambda row: row[0]):
                row = {"timestamp": round(at_s * 1000), "input_length": prompt, "output_length": output}
                print(json.dumps(row | {"block_size": _BLOCK, "hash_ids": ids}), file=file)
        engine = replay.Engine(tokenizer=tokenizer, dummy_weights=dummy_weights)
        at_once = concurrency and int(concurrency * math.sqrt(pace))
        synthetic = replace(traceio.read(trace), synthetic=True)
        replay.run(
            synthetic,
            url=url,
            out=folder / name,
            engine=engine,
            all=True,
            max_gap=math.inf,
            concurrency=at_once,
        )


if __name__ == "__main__":
    main()
