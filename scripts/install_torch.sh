#!/bin/sh
# Installs the pinned torch into the venv "$1", in the build that suits this machine.
set -eu
python="$1/bin/python"
pin=$(grep '^torch==' "$(dirname "$0")/../constraints.txt")

"$python" -m pip freeze | grep "^$pin" >/dev/null && exit 0
if [ "$(uname -s)" = Linux ]; then
    # The default Linux build brings gigabytes of CUDA libraries, of no use without a GPU.
    if ! nvidia-smi -L >/dev/null 2>&1; then
        "$python" -m pip install --quiet "$pin+cpu" 2>/dev/null && exit 0
    fi
    # uv knows which of PyTorch's own builds fits the driver, or the lack of one.
    "$python" -m pip install --quiet uv &&
        "$python" -m uv pip install --python "$python" --torch-backend=auto "$pin" && exit 0
    echo "No torch build made for this machine can be reached; installing the default one." >&2
fi
"$python" -m pip install "$pin"
