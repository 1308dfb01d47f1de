"""Semantic search in which the server learns neither the question nor the texts returned.

    python examples/private_search.py [DATA]

DATA is a folder with Banking77 (Casanueva et al. 2020, CC BY 4.0) and its sentence embeddings:
banking77_corpus.npy and banking77_queries.npy, and for each a NAME_texts.txt with a line per row.
Without it, a few sentences are embedded by their character trigrams.
"""

import sys
from pathlib import Path

import numpy as np
from sklearn.feature_extraction.text import HashingVectorizer

import splinterjax as sj


def banking77(folder, name):
    texts = (folder / f"banking77_{name}_texts.txt").read_text(encoding="utf-8")
    return texts.removesuffix("\n").split("\n"), np.load(folder / f"banking77_{name}.npy")


def by_trigrams(*texts):
    embedder = HashingVectorizer(analyzer="char_wb", ngram_range=(3, 3), n_features=384)
    return texts, embedder.transform(texts).toarray()


if len(sys.argv) > 1:
    texts, embeddings = banking77(Path(sys.argv[1]), "corpus")
    questions, queries = banking77(Path(sys.argv[1]), "queries")
else:
    texts, embeddings = by_trigrams(
        "My new card has not arrived yet.",
        "How do I report a stolen card?",
        "Which exchange rate do you use for euros?",
        "Why was my transfer declined?",
        "I would like to close my account.",
        "The cash machine kept my card.",
    )
    questions, queries = by_trigrams("My card was stolen!", "What is the exchange rate?")

# The server.
database = sj.Database.from_records(embeddings, metric="cosine")
table = sj.ItemTable.from_items(texts)

# The client.
for question, query in zip(questions[:3], queries, strict=False):
    indices, scores = sj.nearest(sj.secret_key(), query, database, k=3)
    found = [item.decode() for item in sj.retrieve(sj.secret_key(), indices, table)]
    print(question)
    for score, text in zip(scores.tolist(), found, strict=True):
        print(f"  {score:.3f}  {text}")
    assert found[0] == texts[np.argmax(embeddings @ query.astype(float))]

moved = database.info.traffic().total + table.info.traffic(3).total
print(f"Each search moved {moved / 1e6:.2f} MB.")
