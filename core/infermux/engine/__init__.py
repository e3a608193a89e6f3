"""Engines and sessions, written once for every backend."""
