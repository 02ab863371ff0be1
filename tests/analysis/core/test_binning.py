import numpy as np
import polars as pl
import pytest

from analysis.core import binning


def numbers(seed):
    """Over many doublings, with gaps, and cut so that the first is not at the start of its buffer."""
    draw = np.random.default_rng(seed)
    values = pl.Series(draw.lognormal(5, 9 if seed % 2 else 1, 9000).clip(0, 2.0**62))
    values = values.scatter([20, 21], [0.0, -0.0]).cast(pl.Int64 if seed % 3 else pl.Float64)
    return values.scatter(np.flatnonzero(draw.random(9000) < seed / 5), None)[13:]


def bin_of(values):
    return values.cast(pl.Float64).abs().reinterpret(dtype=pl.Int64) // 2**binning.SHIFT


@pytest.mark.parametrize("seed", range(6))
def test_bins_are_those_of_a_grouping(seed):
    values, histogram = numbers(seed), binning.Histogram()
    for some in (values[:5000], values.clear(), values[5000:]):
        histogram.add(some)
    value = pl.first().cast(pl.Float64)
    groups = values.drop_nulls().to_frame().group_by(_bin=bin_of(pl.first()))
    expected = groups.agg(n=pl.len(), low=value.min(), high=value.max(), sum=value.sum()).sort("_bin")
    *found, unknown = histogram.bins().sort("_bin", nulls_last=True).rows()
    assert unknown == (None, values.null_count(), None, None, 0)
    assert found == [(*row[:4], pytest.approx(row[4])) for row in expected.rows()]


@pytest.mark.parametrize("seed", range(5))
def test_near_values_are_those_in_the_same_bins(seed):
    values = numbers(seed)
    lows = values.drop_nulls().cast(pl.Float64).abs()[::2]
    expected = values.filter(bin_of(values).is_in(bin_of(lows).implode())).cast(pl.Float64)
    sieve = binning.Sieve(lows)
    for some in (values[:5000], values.clear(), values[5000:]):
        sieve.add(some)
    assert len(sieve) == len(expected)
    assert sieve.emptied().tolist() == expected.to_list()
    assert not len(sieve.emptied())
