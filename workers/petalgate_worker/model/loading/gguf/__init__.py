"""GGUF files: their headers, where their bytes are, and the model that they hold."""
