"""A stand-in for `nvidia-smi`, which answers the queries that Petalgate makes."""

import os

P40, V100, RTX_3090, RTX_5090 = (
    ("Tesla P40", "6.1"),
    ("Tesla V100-PCIE-32GB", "7.0"),
    ("NVIDIA GeForce RTX 3090", "8.6"),
    ("NVIDIA GeForce RTX 5090", "12.0"),
)


def with_cards(folder, *cards, driver="580.65.06"):
    """The environment in which the driver lists these cards."""
    rows = "\n".join(f"{name}, {capability}, {driver}" for name, capability in cards)
    program = folder / "nvidia-smi"
    program.write_text(
        f'#!/bin/sh\nrows="{rows}"\n'
        'if [ "$1" = --query-gpu=compute_cap ]; then echo "$rows" | cut -d, -f2 | tr -d " "\n'
        'else echo "$rows"; fi\n'
    )
    program.chmod(0o755)
    return {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
