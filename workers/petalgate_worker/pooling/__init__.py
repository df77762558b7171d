"""Embedding and reranking models, which vLLM calls pooling models. Each runs whole in one worker."""
