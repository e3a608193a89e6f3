"""Transcription, speech and images: NumPy loops over `Graph`, written once for every backend."""
