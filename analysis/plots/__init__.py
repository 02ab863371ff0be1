"""Figures. Each function takes matplotlib axes, or makes them, and returns them."""

from analysis.plots.reuse_plots import reuse
from analysis.plots.style import save
from analysis.plots.tables import arrivals, draw, latency, sessions, tokens

__all__ = ["arrivals", "draw", "latency", "reuse", "save", "sessions", "tokens"]
