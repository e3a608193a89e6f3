"""Runs a program on the CPU, with our own kernels and KV cache."""
