"""Runs a language model step by step, and keeps its KV caches."""
