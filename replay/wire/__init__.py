"""Talking to an OpenAI-style server over HTTP."""
