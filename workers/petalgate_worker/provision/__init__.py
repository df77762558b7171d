"""Before a model is served: memory sizing, `plan`, and downloads."""
