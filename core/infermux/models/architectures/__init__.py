"""The decoder architectures, each described once for every backend."""
