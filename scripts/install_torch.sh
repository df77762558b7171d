#!/bin/sh
# Installs the pinned torch into the venv "$1", in the build that suits this machine, or in $TORCH_BUILD.
# If the venv "$2" has the CPU build for the same Python, the two share its files as hard links.
set -eu
python="$1/bin/python"
pin=$(grep '^torch==' "$(dirname "$0")/../constraints.txt")

"$python" -m pip freeze | grep "^$pin" >/dev/null && exit 0
if [ "$(uname -s)" = Linux ]; then
    packages=$("$python" -c 'import sysconfig; print(sysconfig.get_path("platlib"))')
    donor="${2:-/nonexistent}/lib/${packages##*/lib/}"
    record="$donor/torch-${pin#*==}+cpu.dist-info"
    # The record comes last, so that pip installs torch anew if the links cannot be made.
    if [ -d "$record" ] && [ ! -e "$packages/torch" ]; then
        cp -al "$donor/torch" "$donor/torchgen" "$donor/functorch" "$packages" 2>/dev/null && cp -a "$record" "$packages"
    fi
    # The default Linux build brings gigabytes of CUDA libraries, of no use without a GPU.
    if [ -z "${TORCH_BUILD:-}" ] && ! nvidia-smi -L >/dev/null 2>&1; then
        "$python" -m pip install --quiet "$pin+cpu" 2>/dev/null && exit 0
    fi
    # uv knows which of PyTorch's own builds fits the driver, or the lack of one. It does not look at the cards,
    # and CUDA 13 has dropped those before Turing.
    build=${TORCH_BUILD:-$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null |
        awk '$1 + 0 > 0 && $1 < 7.5 { old = 1 } END { print old ? "cu126" : "auto" }')}
    "$python" -m pip install --quiet uv &&
        "$python" -m uv pip install --python "$python" --torch-backend="$build" "$pin" && exit 0
    if [ -n "${TORCH_BUILD:-}" ]; then
        echo "torch's $build build cannot be installed." >&2
        exit 1
    fi
    echo "No torch build made for this machine can be reached; installing the default one." >&2
fi
"$python" -m pip install "$pin"
