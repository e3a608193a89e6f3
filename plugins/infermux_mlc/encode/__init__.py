"""Embedders and rerankers: from a checkpoint to an `Encoder`."""
