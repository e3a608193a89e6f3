"""Vectors for texts, and scores for how well documents answer a query."""

from infermux.pipelines.embedding.embedder import Embedder
from infermux.pipelines.embedding.reranker import Reranker
from infermux.pipelines.embedding.results import EmbeddingPerfMetrics, Embeddings, Ranking

__all__ = ["Embedder", "EmbeddingPerfMetrics", "Embeddings", "Ranking", "Reranker"]
