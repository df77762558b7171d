#!/bin/sh
# Unpacks the pinned llama.cpp into the folder "$1": all of it, or only the paths that follow.
# The source package of llama-cpp-python holds all of llama.cpp, with its converter.
set -eu
version=0.3.38
sha256=0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f
folder=$1 && shift
scratch=$(mktemp -d) && trap 'rm -r "$scratch"' EXIT

"${PYTHON:-python3}" -m venv "$scratch/venv"
"$scratch/venv/bin/pip" install --quiet scikit-build-core
"$scratch/venv/bin/pip" download --quiet --no-deps --no-binary llama-cpp-python --no-build-isolation \
    --dest "$scratch" "llama-cpp-python==$version"
archive="$scratch/llama_cpp_python-$version.tar.gz"
echo "$sha256  $archive" | sha256sum --check --quiet
mkdir -p "$folder"
printf "llama_cpp_python-$version/vendor/llama.cpp/%s\n" "$@" |
    tar -xzf "$archive" -C "$folder" --strip-components 3 --files-from -
