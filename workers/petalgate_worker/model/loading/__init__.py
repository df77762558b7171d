"""Weight sources: a model's config, tokenizer and tensors, from safetensors or GGUF files."""
