"""Our own CPU kernels, written as explicit vectors."""
