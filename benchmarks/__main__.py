"""`make bench [ARGS="NAME ..."]`: each figure beside its peer, from one run on an otherwise idle machine."""

import json
import sys
import tempfile

from benchmarks import faults, gateway, latency, memory, throughput
from benchmarks.report import table
from tests.support.cluster import Launcher
from tests.support.processes import ROOT

BENCHMARKS = {
    "throughput": throughput.run,
    "quantized": throughput.quantized,
    "long-prompts": latency.long_prompts,
    "slow-link": latency.slow_link,
    "gateway": gateway.run,
    "memory": memory.run,
    "pause": faults.pause,
    "slow-replica": faults.slow_replica,
}


def main(names: list[str]) -> None:
    if unknown := set(names) - BENCHMARKS.keys():
        sys.exit(f"unknown benchmark {unknown.pop()}; choose from {', '.join(BENCHMARKS)}")
    results = ROOT / "benchmarks/results"
    results.mkdir(exist_ok=True)
    rows = []
    for name in names or BENCHMARKS:
        print(f"running {name}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder, Launcher(folder) as launcher:
            found = list(BENCHMARKS[name](launcher))
        (results / f"{name}.json").write_text(json.dumps([row._asdict() for row in found], indent=1))
        rows += found
        print(table(found), file=sys.stderr)
    print(table(rows))


main(sys.argv[1:])
