"""The cluster's set of models: what is loaded, and the steps of a load, an unload and a removal."""
