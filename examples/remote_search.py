"""Serve texts by their embeddings, search them privately, update them and search again.

The texts are the first lines of the docstrings in Python's standard library. They are embedded by
all-MiniLM-L6-v2 (Apache-2.0), whose 23 MB are downloaded from Hugging Face on the first run. The
server learns how many queries were asked and how many texts fetched, and nothing of which.
"""

import inspect
import math
import shutil
import statistics
import tempfile

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import splinterjax as sj

MODEL = "Xenova/all-MiniLM-L6-v2"
tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
model = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model_quantized.onnx"))


def embed(text):
    encoded = tokenizer.encode(text)
    ids = np.array([encoded.ids], np.int64)[:, : sum(encoded.attention_mask)]
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    return model.run(None, inputs)[0][0].mean(axis=0)


def summaries(module):
    """One line about each public function."""
    return [
        f"{module.__name__}.{name}: {inspect.getdoc(function).splitlines()[0]}"
        for name, function in inspect.getmembers(module, inspect.isroutine)
        if not name.startswith("_") and inspect.getdoc(function)
    ]


def search(server, question):
    """The client's side. It embeds the question itself."""
    (index,), _ = sj.nearest(sj.secret_key(), embed(question), server, k=1)
    text = sj.retrieve(sj.secret_key(), index, server).decode()
    print(f"{question}\n  {text}\n  Queries left: {server.remaining()}")
    return index, text


texts = summaries(math) + summaries(statistics)
database = sj.Database.from_records([embed(text) for text in texts], metric="cosine")
held = database, sj.ItemTable.from_items(texts)

with tempfile.TemporaryDirectory() as state, sj.serve(held, state, budget=10) as running:
    server = sj.connect(running.url, token=running.state.create_token("ada"))
    question = "How do I delete a folder and everything in it?"
    assert search(server, "What is the square root of a number?")[1].startswith("math.")
    assert not search(server, question)[1].startswith("shutil.")

    # The owner adds texts, and the client finds them without connecting again.
    added = summaries(shutil)
    running.add([embed(text) for text in added], added)
    index, text = search(server, question)
    assert text.startswith("shutil.rmtree")

    running.remove([index])
    assert search(server, question)[0] != index
