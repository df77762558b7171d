"""`pooling.py MODEL KIND DEVICE`: answers each line of `[inputs, batch size, threads]` with its texts/s."""

import json
import sys
import time

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

name, kind, device = sys.argv[1:]
options = {"device": device, "model_kwargs": {"dtype": torch.float32 if device == "cpu" else torch.float16}}
run = (
    CrossEncoder(name, **options).predict if kind == "rerank" else SentenceTransformer(name, **options).encode
)
for line in sys.stdin:
    inputs, batch_size, threads = json.loads(line)
    torch.set_num_threads(threads)
    run(inputs[:8], show_progress_bar=False)
    started = time.perf_counter()
    run(inputs, batch_size=batch_size, show_progress_bar=False)
    print(len(inputs) / (time.perf_counter() - started), flush=True)
