"""`python -m traceio`, and what the commands of every package share."""
