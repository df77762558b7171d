"""`make gpu-report`: the checks and benchmarks of a card, on a machine with no network."""
