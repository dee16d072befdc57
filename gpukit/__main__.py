"""`python -m gpukit`: list the devices, and run and check one query on the configured backend."""

import argparse
import sys
from time import perf_counter

import polars as pl

import gpukit as gk

_ROWS = 1_000_000


def _query(table: pl.LazyFrame) -> pl.DataFrame:
    value = pl.col("value")
    return (
        table.filter(value > 10)
        .group_by("key")
        .agg(pl.len(), total=value.sum(), most=value.max())
        .sort("key")
        .collect()
    )


def main() -> int:
    argparse.ArgumentParser(
        "python -m gpukit", description=__doc__, epilog="GPUKIT_BACKEND picks the backend."
    ).parse_args()
    print("Devices", *(f"  {device}" for device in gk.devices()), sep="\n")
    row = pl.int_range(_ROWS)
    frame = pl.select(key=row % 100, value=row * 7919 % 1000)
    try:
        table = gk.upload(frame)
        _query(table)
        start = perf_counter()
        answer = _query(table)
        seconds = perf_counter() - start
    except (gk.GpukitError, ValueError) as error:
        print(f"\n{error}", file=sys.stderr)
        return 1
    run, agrees = gk.history()[-1], answer.equals(_query(frame.lazy()))
    print(f"\nFilter and group {_ROWS:,} rows", f"  ran on {run.backend}: {run.device}", sep="\n")
    print(f"  strategy {run.strategy}: {run.reason}", *(f"  fallback: {reason}" for reason in run.fallbacks), sep="\n")
    print(f"  {1e3 * seconds:.2f} ms, and the answer {'matches' if agrees else 'DIFFERS FROM'} Polars'")
    return 0 if agrees else 1


if __name__ == "__main__":
    sys.exit(main())
