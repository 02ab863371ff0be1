"""The known formats, and the choice among them."""
