"""Builds a `Program` into MLC's model-library interface. It runs in a process of its own."""
