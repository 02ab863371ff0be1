"""From a trace to the requests to send: which rows, how long, and when."""
