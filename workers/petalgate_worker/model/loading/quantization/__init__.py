"""Quantised safetensors checkpoints. Each format has a config, and a linear method that repacks its codes."""
