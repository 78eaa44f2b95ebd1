"""Print each benchmark's ratio beside its goal."""

import argparse
import tempfile
from pathlib import Path

from benchmarks import (
    buckets,
    calls,
    files,
    in_memory,
    large,
    lognormal,
    many_unknowns,
    many_workers,
    matrix_free,
    native_grid,
    network,
    records,
    runs,
    simulated,
    state,
    updates,
    wide,
    wide_positive,
)
from benchmarks.harness import Setting, in_new_process

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        *(
            state.dense,
            buckets.dense_on_s3,
            state.banded,
            state.sparse,
            state.correlated,
            state.unknowns,
            many_unknowns.many_unknowns,
            wide.wide,
            native_grid.native_grid,
            in_memory.in_memory,
            in_memory.small,
            in_memory.draws,
            files.ingest,
            network.files_to_report,
            network.scenarios,
            lognormal.lognormal,
            lognormal.bounded,
            lognormal.large_lognormal,
            lognormal.large_bounded,
            matrix_free.matrix_free,
            updates.append,
            calls.calls,
            calls.csv,
        ),
        *(records.long_record, records.ten_years, records.one_more_step),
        *(many_workers.many_workers, simulated.simulated),
        *(wide_positive.wide_lognormal, wide_positive.wide_bounded),
        *(large.two_workers, large.planning, large.tall, large.square, large.million, large.iterative),
        *(runs.decade_run, runs.native_run, runs.plan),
    )
}


def main() -> None:
    listing = "\n".join(f"  {name:<17}{benchmark.__doc__}" for name, benchmark in BENCHMARKS.items())
    parser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, epilog=listing, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("names", nargs="*", help="the benchmarks to run; by default all")
    parser.add_argument("--seed", type=int, default=0, help="any but 0 also varies the shapes and chunks")
    parser.add_argument("--repeats", type=int, default=3, help="timed runs after the warm-up")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(BENCHMARKS):
        parser.error(f"unknown benchmarks: {', '.join(sorted(unknown))}")
    for name in arguments.names or BENCHMARKS:
        with tempfile.TemporaryDirectory() as folder:
            in_new_process(BENCHMARKS[name], Setting(Path(folder), arguments.seed, arguments.repeats))


if __name__ == "__main__":
    main()
