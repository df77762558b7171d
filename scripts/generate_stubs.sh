#!/bin/sh
# Writes the stubs of every .proto file under the folder "$1". Needs the venv's bin/ on PATH.
set -eu
python -m grpc_tools.protoc -I proto --python_out="$1" --mypy_out="quiet:$1" proto/petalgate_proto/v1/*.proto
python -m grpc_tools.protoc -I proto --grpc_python_out="$1" --mypy_grpc_out="quiet:$1" \
    $(grep -l '^service ' proto/petalgate_proto/v1/*.proto)
