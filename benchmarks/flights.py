"""Whole queries on the flights, repeated to the size asked for, against Polars. Then some that fall back."""

from collections.abc import Iterator
from statistics import geometric_mean

import polars as pl
from polars import col

import gpukit as gk
from benchmarks.flight_queries import QUESTIONS, load
from benchmarks.measure import check, ms, ours, polars_time, print_table, timed, verdict

_DOWNLOAD_RATE = 25e9
_FALLBACKS = {
    "`cum_sum` of one column": lambda t: t.select(col("distance").cum_sum().max()),
    "`skew` by a string": lambda t: t.group_by("carrier").agg(col("arr_delay").skew()),
}


def main(rows: int) -> None:
    frames = load()
    frames["flights"] = pl.concat([frames["flights"]] * -(-rows // len(frames["flights"])), rechunk=False).head(rows)
    host, resident = ({name: make(frame) for name, frame in frames.items()} for make in (pl.DataFrame.lazy, gk.upload))

    def on_the_device() -> Iterator[list[str]]:
        ratios = []
        for name, question in QUESTIONS.items():
            own, answer = ours(lambda question=question: question(resident).collect(), budget=0.05)
            polars, want = polars_time(question(host))
            check(answer, want)
            ratios.append(ratio := polars / own)
            yield [name, ms(own), ms(polars), f"{ratio:,.0f}x", verdict("10x", ratio >= 10)]
        mean = geometric_mean(ratios)
        yield ["Geometric mean", "", "", f"{mean:,.0f}x", verdict("100x", mean >= 100)]

    def falling_back() -> Iterator[list[str]]:
        for name, query in _FALLBACKS.items():
            with gk.Config(strict=False):
                own, answer = timed(lambda query=query: query(resident["flights"]).collect())
            download = gk.history()[-1].bytes_downloaded / _DOWNLOAD_RATE
            polars, want = polars_time(query(host["flights"]))
            check(answer, want)
            yield [name, ms(own), ms(polars), ms(download), verdict(ms(most := 1.2 * polars + download), own <= most)]

    header = ["Question", "gpukit, ms", "Polars, ms", "Speed-up", "Target"]
    print_table(f"The flights, repeated to {rows:,} rows; wall time", header, on_the_device())
    header = ["Query", "gpukit, ms", "Polars, ms", "Its download at 25 GB/s, ms", "Target, ms"]
    print_table("Queries that fall back", header, falling_back())
