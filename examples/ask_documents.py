"""Answers a question from a folder of text files: python ask_documents.py FOLDER QUESTION"""

import argparse
import re
import textwrap
from pathlib import Path

import numpy as np

import infermux

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="its .md and .txt files are read")
parser.add_argument("question")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct", help="the chat model")
arguments = parser.parse_args()

# Paragraphs, in pieces that are short enough for the embedder.
passages = [
    (path, piece)
    for path in sorted(arguments.folder.rglob("*"))
    if path.suffix in (".md", ".txt") and path.is_file()
    for paragraph in re.split(r"\n\s*\n", path.read_text(encoding="utf-8-sig", errors="replace"))
    for piece in textwrap.wrap(paragraph, 800)
]
if not passages:
    parser.error(f"{arguments.folder} has no .md or .txt file with text in it")

# Vectors find likely passages quickly. This model's have unit length, so a product is a cosine.
with infermux.load_embedder() as embedder:
    vectors = embedder.embed([text for _, text in passages], truncate=True).vectors
    [wanted] = embedder.embed([arguments.question]).vectors
likely = [passages[index] for index in np.argsort(-(vectors @ wanted))[:20]]

# A reranker reads each of those together with the question, which is slower and more exact.
with infermux.load_reranker() as reranker:
    ranking = reranker.rank(arguments.question, [text for _, text in likely], truncate=True)
best = [likely[index] for index in ranking.order[:3]]

context = "\n\n".join(text for _, text in best)
with infermux.load(arguments.model) as engine, engine.create_session() as session:
    session.add_message("user", f"{context}\n\nAnswer from the text above. {arguments.question}")
    for chunk in session.stream(max_new_tokens=200):
        print(chunk.text, end="", flush=True)
print("\n\nSources:", ", ".join(dict.fromkeys(str(path) for path, _ in best)))
