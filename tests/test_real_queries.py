"""Whole queries on public data: New York's flights of 2013, and TPC-H."""

import polars as pl
import pytest
from oracle import assert_same

import gpukit as gk
from benchmarks import flight_queries, tpch_queries


def test_questions_about_flights(backend):
    frames = flight_queries.load()
    if backend == "simulator":
        frames["flights"] = frames["flights"][::9]
    host, resident = ({name: make(frame) for name, frame in frames.items()} for make in (pl.DataFrame.lazy, gk.upload))
    for question in flight_queries.QUESTIONS.values():
        assert_same(question(resident).collect(), question(host).collect(engine="in-memory"), ordered=False)
        assert gk.last_run().backend == backend


@pytest.mark.parametrize("part", range(3))
def test_tpch(backend, part):
    frames = tpch_queries.generate(0.01 if backend == "simulator" else 0.1)
    resident = pl.SQLContext({name: gk.upload(frame) for name, frame in frames.items()})
    for text in list(tpch_queries.QUERIES.values())[part::3]:
        assert_same(resident.execute(text).collect(), pl.SQLContext(frames).execute(text).collect(engine="in-memory"))
