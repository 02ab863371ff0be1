"""What a request holds: token ids or text, and constraints on its output."""
