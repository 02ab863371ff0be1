"""When synthetic requests arrive, which model they ask for, and how long they are."""

from __future__ import annotations

import numpy as np

HOUR_S = 3600
DAY_S = 24 * HOUR_S

# Name, share of rows, median input, median output, spread of both, seconds per output token.
_KNOWN_MODELS = [
    ("meta-llama/Llama-3.3-70B-Instruct", 0.478, 330, 40, 1.2, 0.035),
    ("Qwen/Qwen3-32B", 0.303, 951, 431, 0.6, 0.026),
    ("deepseek-ai/DeepSeek-R1-Distill-Llama-70B", 0.06, 420, 1500, 0.8, 0.033),
    ("meta-llama/Meta-Llama-3.1-70B-Instruct", 0.032, 480, 110, 1.0, 0.038),
    ("Qwen/Qwen3-Next-80B-A3B-Instruct", 0.021, 1572, 1728, 0.5, 0.016),
    ("Qwen/Qwen2.5-VL-72B-Instruct", 0.013, 1200, 150, 0.8, 0.04),
    ("swissai/Apertus-8B-Instruct", 0.01, 75, 10, 0.1, 0.012),
    ("openai/gpt-oss-120b", 0.006, 4288, 1342, 0.3, 0.06),
    ("swissai/apertus3-70b-15T-sft", 0.006, 300, 200, 0.8, 0.036),
    ("swissai/Apertus-70B-Instruct", 0.005, 356, 124, 0.6, 0.036),
    ("Qwen/Qwen3-Next-80B-A3B-Thinking", 0.003, 5872, 2968, 1.1, 0.009),
]
# The model is free user input, so a trace holds nulls, typing errors and even a pasted key.
ODD_MODELS = ["\\N", "qwen/qwen3-32b", "Qwen/Qwen3-23B", "sk-0Synthetic1Not2A3Real4Key5x6y7z8"]
_CUSTOM_MODELS = 199


def _models() -> np.recarray:
    """One record a model. The odd names come last, with a share of 0."""
    rows = list(_KNOWN_MODELS)
    tail = 1 / np.arange(4, _CUSTOM_MODELS + 4) ** 1.6
    tail *= (1 - sum(row[1] for row in rows)) / tail.sum()
    for i, share in enumerate(tail):
        name = f"lab-{i % 23:02}/finetune-{i:03}"
        rows.append((name, share, 100 + i * 137 % 900, 30 + i * 89 % 400, 0.8, 0.01 + i % 7 * 0.005))
    rows += [(name, 0.0, 200, 100, 0.8, 0.03) for name in ODD_MODELS]
    names = "name,share,median_input,median_output,spread,seconds_per_token"
    return np.rec.fromrecords(rows, formats="O,f8,i8,i8,f8,f8", names=names)


MODELS = _models()


class BurstyTraffic:
    """A day-and-night background under bursts, each burst one batch job on one model.

    The rate is constant between knots, so any share of the rows can be drawn without the others.
    """

    def __init__(self, rng: np.random.Generator, rows: int, start_s: int, span_s: float):
        bursts = int(np.clip(np.sqrt(rows) / 2, 3, 2000))
        slots = np.concatenate([[0], np.cumsum(rng.gamma(2, size=bursts))])
        slots *= span_s / slots[-1]
        sizes = rng.lognormal(0, 1.1, bursts) * self._growth(slots[1:], span_s)
        sizes *= 0.75 * rows / sizes.sum()
        rates = rng.lognormal(np.log(max(rows, 1) ** 0.12 / 1.5), 0.7, bursts)
        lengths = np.minimum(sizes / rates, 0.8 * np.diff(slots))
        starts = slots[:-1] + rng.random(bursts) * (np.diff(slots) - lengths)

        hours = np.linspace(0, span_s, int(np.clip(span_s / HOUR_S, 1, 100_000)) + 1)
        self.knots = np.unique(np.concatenate([hours, starts, starts + lengths]))
        middles, widths = (self.knots[1:] + self.knots[:-1]) / 2, np.diff(self.knots)

        day, hour = np.divmod((start_s + middles) / HOUR_S, 24)
        weekend = (day + 3) % 7 >= 5  # the epoch fell on a Thursday
        background = widths * (1.15 + np.cos((hour - 13) * np.pi / 12)) * np.where(weekend, 0.4, 1)
        background *= self._growth(middles, span_s)
        background *= 0.25 * rows / background.sum()

        burst = np.maximum(np.searchsorted(starts, middles) - 1, 0)
        inside = (middles > starts[burst]) & (middles < (starts + lengths)[burst])
        bursting = np.where(inside, widths * (sizes / lengths)[burst], 0)
        self.burst_share = bursting / (bursting + background)
        self.cumulative = np.concatenate([[0], np.cumsum(bursting + background)])
        self.cumulative /= self.cumulative[-1]

        # Dealing the bursts out by size keeps the models' shares even where there are few bursts.
        order = rng.permutation(bursts)
        burst_model = np.empty(bursts, np.int64)
        burst_model[order] = self._model_at((np.cumsum(sizes[order]) - sizes[order] / 2) / sizes.sum())
        self.burst_model = burst_model[burst]

    @staticmethod
    def _growth(seconds: np.ndarray, span_s: float) -> np.ndarray:
        """A service of many months starts almost unused; a short trace has no such trend."""
        return 0.002 + (seconds / span_s) ** min(2.0, span_s / (200 * DAY_S))

    def _model_at(self, quantiles: np.ndarray) -> np.ndarray:
        used = MODELS.share[MODELS.share > 0]
        return np.searchsorted(np.cumsum(used)[:-1], quantiles)

    def draw(
        self, rng: np.random.Generator, count: int, low: float, high: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Rising offsets in ms, and models, for the part of all requests between two quantiles."""
        quantiles = np.sort(rng.uniform(low, high, count))
        offsets_s = np.interp(quantiles, self.cumulative, self.knots)
        piece = np.searchsorted(self.cumulative[1:-1], quantiles)
        in_burst = rng.random(count) < self.burst_share[piece]
        model = np.where(in_burst, self.burst_model[piece], self._model_at(rng.random(count)))
        return (offsets_s * 1000).astype(np.int64), model


def draw_lengths(rng: np.random.Generator, median: np.ndarray, spread: np.ndarray, most: int) -> np.ndarray:
    lengths = median * np.exp(spread * rng.standard_normal(len(median)))
    return np.clip(np.rint(lengths), 1, most).astype(np.int64)


def pick(rng: np.random.Generator, count: int, share: float) -> np.ndarray:
    """Positions for a quirk. Even a rare one gets a row, so that a small file holds them all."""
    return rng.choice(count, max(round(count * share), int(count >= 50)), replace=False)
