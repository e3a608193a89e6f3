"""The OpenAI-compatible server. Only `settings` imports without the `serve` extra."""
