"""Large Parquet sources, scanned where they lie in parts whose results add up."""
