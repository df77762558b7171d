"""Weights, blocks and the KV cache. Knows hidden states and nothing of networks."""
