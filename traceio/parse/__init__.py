"""From bytes to lines to raw columns: text, JSON, CSV and frames."""
