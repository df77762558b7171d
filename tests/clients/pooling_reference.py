"""What sentence-transformers gives: `pooling_reference.py JOBS RESULTS`, both JSON files."""

import json
import sys
from pathlib import Path

import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Dense

jobs, results = json.loads(Path(sys.argv[1]).read_text()), {}
for name, job in jobs["models"].items():
    if job["kind"] == "rerank":
        model = CrossEncoder(job["model"], device="cpu", **job.get("options", {}))
    else:
        model = SentenceTransformer(job["model"], device="cpu", **job.get("options", {}))
    if job.get("dense"):
        torch.manual_seed(0)
        model.add_module("3", Dense(model[1].get_embedding_dimension(), 24))
    # So that the files are those which this version writes.
    if job.get("save"):
        model.save(job["save"], create_model_card=False)
    found = model.predict(jobs["pairs"]) if job["kind"] == "rerank" else model.encode(jobs["texts"])
    results[name] = found.tolist()
Path(sys.argv[2]).write_text(json.dumps(results))
