"""Models that read whole texts, to embed or rerank them: their families, their folders and their graphs."""
