"""What every analysis is built from: its rows, its table, distributions and time."""
