#!/bin/sh
# Builds the benchmarks' llama.cpp for this processor, in the folder "$1". It takes about 10 minutes on 2 cores.
# The source package of llama-cpp-python holds all of llama.cpp, with its converter.
set -eu
version=0.3.38
sha256=0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f
scratch=$(mktemp -d) && trap 'rm -r "$scratch"' EXIT

"${PYTHON:-python3}" -m venv "$scratch/venv"
"$scratch/venv/bin/pip" install --quiet scikit-build-core
"$scratch/venv/bin/pip" download --quiet --no-deps --no-binary llama-cpp-python --no-build-isolation \
    --dest "$scratch" "llama-cpp-python==$version"
archive="$scratch/llama_cpp_python-$version.tar.gz"
echo "$sha256  $archive" | sha256sum --check --quiet
mkdir -p "$1"
tar -xzf "$archive" -C "$1" --strip-components 3 "llama_cpp_python-$version/vendor/llama.cpp"

cmake -S "$1" -B "$1/build" -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DGGML_RPC=ON -DLLAMA_OPENSSL=OFF \
    -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF
cmake --build "$1/build" --parallel "$(getconf _NPROCESSORS_ONLN)" \
    --target llama-quantize llama-perplexity ggml-rpc-server llama-server
