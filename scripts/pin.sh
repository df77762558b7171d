#!/bin/sh
# Rewrites constraints.txt from what .venv holds, after the tests have passed on it.
set -eu
{
    echo "# The tested versions, which make installs. Written by scripts/pin.sh."
    .venv/bin/python -m pip list --format=freeze --exclude-editable --exclude pip --exclude setuptools | sed 's/+.*//'
} > constraints.txt
