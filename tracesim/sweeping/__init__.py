"""A trace at several loads, on a server or a profile, as curves of latency against load."""
