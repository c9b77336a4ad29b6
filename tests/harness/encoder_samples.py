"""Texts, and what sentence-transformers makes of them.

`make bench-embeddings ARGS=--record` writes the file anew.
"""

from pathlib import Path

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
RECORDED = Path(__file__).with_name("sentence_transformers.json")

QUERY = "How many people live in Berlin?"
LONG = " ".join(f"District {number} of the city has a market hall." for number in range(90))
TEXTS = [
    "Berlin is well known for its museums.",
    "Berlin had a population of 3,520,031 registered inhabitants in 2016.",
    "  Crème brûlée,\t東京 and 🦀 [SEP] don't mix.\n",
    "",
    LONG,  # more than either model's context
]
PAIRS = [*((QUERY, text) for text in TEXTS), (LONG, TEXTS[0]), (LONG[:1500], LONG[200:])]
