"""From named sources to typed, ordered and counted rows."""
