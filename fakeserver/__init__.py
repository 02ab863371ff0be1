"""A fake OpenAI-style server for the tests and the benchmarks. It is not installed with the project."""
