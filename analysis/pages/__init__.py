"""HTML pages, and the report on a trace."""
