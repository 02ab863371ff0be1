"""A run's figures have fixed margins, which must hold their widest labels."""

import pytest

from analysis.plots import style


@pytest.mark.parametrize("top", [0.00025, 1, 875_000, 3e9])
@pytest.mark.parametrize("names", [[], ["sent", "failed, by when sent", "finished", "planned"]])
def test_nothing_is_cut_off(top, names):
    ax = style.axes(style.blank(), title="Latency", x="Request", y="Milliseconds")
    for name in names or [None]:
        ax.plot([0, top], [0, top], label=name)
    ax.set(xlim=(0, top), ylim=(0, top))
    style.legend(ax)
    style.fix_margins(ax)
    left, bottom, right, upper = ax.figure.get_tightbbox().extents
    assert min(left, bottom, style.SIZE[0] - right, style.SIZE[1] - upper) >= 0
