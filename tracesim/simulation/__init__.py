"""From a trace and a profile to a simulated run folder."""
