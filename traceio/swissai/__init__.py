"""The published SwissAI files: where they are, what they hold, and their rows for `load_dataset`."""
