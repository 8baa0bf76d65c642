"""The benchmarks behind docs/performance.md."""

import argparse
import tempfile
from pathlib import Path

from bench import failures, lighthouse, lowering, pytorch, slow_links, state, transfers, versus
from bench.table import HEADING
from tests.support.cluster import Cluster

BENCHMARKS = {
    run.__name__: run
    for run in (
        versus.python_step,
        versus.python_allreduce,
        versus.python_heal,
        transfers.allreduce,
        transfers.gloo,
        transfers.step,
        transfers.heal,
        state.save,
        state.audit,
        failures.stall,
        failures.churn,
        failures.outage,
        pytorch.pytorch_step,
        pytorch.pytorch_stall,
        pytorch.pytorch_churn,
        pytorch.torchft_stall,
        lighthouse.torchft_round,
        lighthouse.streams,
        lighthouse.turnover,
        slow_links.compression,
        slow_links.diloco,
        lowering.lowering,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument(
        "names", nargs="*", metavar="NAME", help=f"any of {', '.join(BENCHMARKS)}; by default all"
    )
    parser.add_argument("--json", action="store_true", help="print an object for each comparison with a peer")
    arguments = parser.parse_args()
    names = arguments.names or list(BENCHMARKS)
    if unknown := [name for name in names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]}; there are {', '.join(BENCHMARKS)}")
    if not arguments.json:
        print(HEADING)
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            cluster = Cluster(Path(folder))
            try:
                cluster.start_lighthouse()
                for row in BENCHMARKS[name](cluster):
                    for line in row.as_json() if arguments.json else row.as_text():
                        print(line, flush=True)
            finally:
                cluster.close()


main()
