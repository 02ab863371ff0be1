"""Prompts as text: the tokenizer, the chat template as vLLM applies it, and block ids made from them."""
