import numpy as np
import pytest

from analysis.core.distribution import weighted_quantiles


@pytest.mark.parametrize("size", [1, 2, 3, 40])
def test_weighted_quantiles_equal_numpys_on_the_repeated_values(size):
    rng = np.random.default_rng(size)
    values, counts = np.sort(rng.exponential(size=size)), rng.integers(1, 5, size)
    shares = np.linspace(0, 1, 101).tolist()
    expected = np.quantile(np.repeat(values, counts), shares)
    assert weighted_quantiles(values, counts, shares) == pytest.approx(expected, rel=1e-12)
