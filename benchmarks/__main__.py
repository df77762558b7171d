"""`make bench [ARGS="NAME ..."]`: each figure beside its peer, from one run on an otherwise idle machine."""

import argparse
import json
import pkgutil
import sys
import tempfile

from benchmarks import load
from benchmarks.report import RESULTS, table
from tests.support.cluster import Launcher

# Imported only when they run, so that each needs only its own peers.
BENCHMARKS = {
    "standard": "standard:run",
    "perplexity": "standard:perplexity",
    "experts": "families:experts",
    "hybrid": "families:hybrid",
    "cache": "families:cache",
    "plan": "plan:run",
    "plan-safetensors": "plan:safetensors",
    "start": "start:run",
    "throughput": "throughput:run",
    "transformers": "unsplit:run",
    "quantized": "throughput:quantized",
    "interop": "interop:run",
    "long-prompts": "latency:long_prompts",
    "slow-link": "latency:slow_link",
    "gateway": "gateway:run",
    "pooling": "pooling:run",
    "memory": "memory:run",
    "growth": "memory:growth",
    "pause": "faults:pause",
    "slow-replica": "faults:slow_replica",
    "short-chat": "contention:short_chat",
    "flood": "contention:flood",
    "second-turn": "contention:second_turn",
    "span-replay": "contention:span_replay",
    "gateway-restart": "contention:gateway_restart",
    "keyed-requests": "contention:keyed_requests",
    "profile": "steps:run",
    "standard-profile": "steps:standard",
}
# Names that stand for several.
SECTIONS = {"load": [name for name, target in BENCHMARKS.items() if target.startswith("contention:")]}

# These read the host's memory, or are about a model of their own.
_STANDARD_ONLY = (
    "standard-profile",
    "standard",
    "perplexity",
    "experts",
    "hybrid",
    "pooling",
    "cache",
    "plan",
    "plan-safetensors",
    "start",
    "interop",
    "slow-link",
    "memory",
    "growth",
    "second-turn",
    "keyed-requests",
)


def main() -> None:
    choices = ", ".join([*BENCHMARKS, *(f"{key} ({' + '.join(names)})" for key, names in SECTIONS.items())])
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"some of: {choices}")
    parser.add_argument("--device", default="cpu", help="cpu, in float32, or cuda, in 16 bits")
    parser.add_argument(
        "--model", default=load.MODEL, help="a hub id, a folder, or random-8b, whole or as random-8b:BLOCKS"
    )
    args = parser.parse_args()
    args.names = [name for given in args.names for name in SECTIONS.get(given, [given])]
    if unknown := set(args.names) - BENCHMARKS.keys():
        parser.error(f"unknown benchmark {unknown.pop()}; choose from {choices}")
    RESULTS.mkdir(exist_ok=True)
    load.MODEL = args.model
    if args.model.startswith("random-8b"):
        load.MODEL = pkgutil.resolve_name("benchmarks.random_model:make")(
            int(args.model.partition(":")[2] or 32)
        )
    dtype = "float32" if args.device == "cpu" else "auto"
    rows = []
    standard = (args.device, load.MODEL) == ("cpu", load.STANDARD_MODEL)
    for name in args.names or [name for name in BENCHMARKS if standard or name not in _STANDARD_ONLY]:
        print(f"running {name}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder, Launcher(folder, args.device, dtype) as launcher:
            found = list(pkgutil.resolve_name(f"benchmarks.{BENCHMARKS[name]}")(launcher))
        (RESULTS / f"{name}.json").write_text(json.dumps([row._asdict() for row in found], indent=1))
        rows += found
        print(table(found), file=sys.stderr)
    print(table(rows))


main()
