"""The tables on latency, tokens and arrivals."""
