"""From a GGUF file's metadata to transformers' config. Absent keys have llama.cpp's defaults."""
