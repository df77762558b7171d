#!/bin/sh
# Builds the benchmarks' llama.cpp for this processor, in the folder "$1". It takes about 10 minutes on 2 cores.
set -eu
sh "$(dirname "$0")/unpack_llama_cpp.sh" "$1"

cmake -S "$1" -B "$1/build" -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON -DGGML_RPC=ON -DLLAMA_OPENSSL=OFF \
    -DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF
cmake --build "$1/build" --parallel "$(getconf _NPROCESSORS_ONLN)" \
    --target llama-quantize llama-perplexity ggml-rpc-server llama-server
