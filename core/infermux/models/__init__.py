"""Finding, reading, describing and quantising models."""
