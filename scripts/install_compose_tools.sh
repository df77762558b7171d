#!/bin/sh
# Installs what tests/compose needs and this machine lacks. --no-engine leaves out what builds and runs containers.
set -eu
tools="$(cd "$(dirname "$0")/.." && pwd)/.venv-compose"
PATH="$tools/bin:$PATH:/usr/sbin"
has() { command -v "$1" >/dev/null; }
fail() { echo "$1" >&2; exit 1; }

conda= debian=
docker compose version >/dev/null 2>&1 || has docker-compose || conda="$conda docker-compose"
has nginx || conda="$conda nginx"
# A viewer of traces, on the OpenTelemetry Collector's receiver.
has otel-tui || conda="$conda otel-tui"
if [ "${1:-}" != --no-engine ] && ! docker info >/dev/null 2>&1; then
    [ "$(id -u)" = 0 ] && has apt-get || fail "Start a Docker engine, or run this as root on Debian to use podman."
    for package in podman buildah runc netavark aardvark-dns catatonit debootstrap iptables iproute2; do
        dpkg-query -s "$package" 2>/dev/null | grep -q 'ok installed' || debian="$debian $package"
    done
fi

if [ -n "$conda" ]; then
    has micromamba || fail "Install micromamba, or these:$conda"
    mkdir -p "$tools/conda-meta" && touch "$tools/conda-meta/history"
    micromamba install --yes --quiet --prefix "$tools" --override-channels --channel conda-forge $conda
fi
if [ -n "$debian" ]; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends $debian >/dev/null
fi
if ! has promtool || ! has prometheus; then
    has apt-get || fail "Install Prometheus, with its promtool."
    # Unpacked, since installing the package would start a server.
    scratch=$(mktemp -d) && trap 'rm -r "$scratch"' EXIT && cd "$scratch"
    apt-get download -qq prometheus 2>/dev/null || { apt-get update -qq && apt-get download -qq prometheus; }
    dpkg-deb --extract prometheus_*.deb .
    install -D -t "$tools/bin" usr/bin/prometheus usr/bin/promtool
fi
