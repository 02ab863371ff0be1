"""From the journal to the requests table and its summary."""
