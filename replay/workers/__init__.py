"""Sending from several processes. The run's own process keeps the clock, the router and the journal."""
