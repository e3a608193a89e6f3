"""GGUF, llama.cpp's file format, read as if it were a transformers checkpoint."""
