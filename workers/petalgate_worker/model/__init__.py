"""The model: loading its weights, its layers, attention, the KV cache and kernels. It knows nothing of the swarm."""
