"""Matrices from edges, and PageRank against NetworkX."""

import networkx as nx
import numpy as np
import polars as pl
import pytest

import gpukit as gk

EDGES = pl.DataFrame({"from": ["b", "a", "b", "b"], "to": ["a", "c", "c", "a"], "weight": [1, 2, 4, 8]})


@pytest.mark.parametrize(
    ("edges", "ids"),
    [
        (EDGES, ["a", "b", "c"]),
        (EDGES.lazy().cast({"to": pl.Categorical}), ["a", "b", "c"]),
        (
            EDGES.with_columns(pl.Series("from", [7, 0, 7, 7], pl.UInt8), to=pl.Series([0, 2**40, 2**40, 0])),
            [0, 7, 2**40],
        ),
        (EDGES.with_columns(pl.Series("from", [7, 2, 7, 7]), to=pl.Series([2, 9, 9, 2])), [2, 7, 9]),
    ],
    ids=["strings", "categories", "scattered integers", "small integers"],
)
def test_edges_add_up_between_sorted_ids(simulator, edges, ids):
    weighted, found = gk.sparse.from_edges(edges, "from", "to", "weight")
    counted, _ = gk.sparse.from_edges(edges, "from", "to")
    assert found.to_list() == ids
    np.testing.assert_array_equal(weighted @ np.eye(3, dtype=int), [[0, 0, 2], [9, 0, 4], [0, 0, 0]], strict=True)
    np.testing.assert_array_equal(counted @ [1, 1, 1], [1.0, 3.0, 0.0], strict=True)


def test_no_edges(simulator):
    graph, ids = gk.sparse.from_edges(EDGES.clear(), "from", "to")
    assert (graph.shape, len(ids), gk.sparse.pagerank(graph).to_numpy().shape) == ((0, 0), 0, (0,))


@pytest.mark.parametrize(
    ("edges", "error", "cause"),
    [
        (EDGES.with_columns(to=pl.Series(["a", "b", None, "a"])), ValueError, "'to' has a null id in row 2"),
        (EDGES.with_columns(weight=None), ValueError, "'weight' has a null value"),
        (EDGES.drop("to"), ValueError, "no column 'to'"),
        (EDGES.with_columns(to=1), TypeError, "all integers or all strings"),
        (EDGES.with_columns(weight="to"), TypeError, "numbers"),
        (EDGES.to_dict(), TypeError, "not dict"),
    ],
)
def test_bad_edges_are_refused(simulator, edges, error, cause):
    with pytest.raises(error, match=cause):
        gk.sparse.from_edges(edges, "from", "to", "weight")


def check_pagerank(*, is_personal):
    """Nodes from 40 on are dangling, and some edges repeat or weigh nothing."""
    rng = np.random.default_rng(0)
    edges = pl.DataFrame({name: rng.integers(0, bound, 200) for name, bound in (("a", 40), ("b", 60), ("w", 4))})
    graph, ids = gk.sparse.from_edges(edges, "a", "b", "w")
    jumps, reference = rng.random(len(ids)) if is_personal else None, nx.MultiDiGraph()
    reference.add_weighted_edges_from(edges.rows())
    want = nx.pagerank(reference, 0.8, dict(zip(ids, jumps, strict=True)) if is_personal else None, tol=1e-14)
    with gk.no_downloads():
        ranks = gk.sparse.pagerank(graph, alpha=0.8, personalization=jumps)
    np.testing.assert_allclose(ranks.to_numpy(), [want[node] for node in ids], atol=1e-10)


@pytest.mark.parametrize("is_personal", [False, True])
def test_pagerank_is_networkxs(backend, is_personal):
    check_pagerank(is_personal=is_personal)


def test_pagerank_on_the_cpu():
    with gk.Config(backend="cpu"):
        check_pagerank(is_personal=False)


@pytest.mark.parametrize(
    ("sign", "options", "error", "cause"),
    [
        (-1, {}, ValueError, "not negative"),
        (1, {"alpha": 2}, ValueError, "alpha"),
        (1, {"personalization": [1, 1]}, ValueError, "3 nodes"),
        (1, {"personalization": [0, 0, 0]}, ValueError, "not all zero"),
        (1, {"personalization": {"a": 1}}, TypeError, "in the order of the ids"),
        (1, {"max_iter": 1}, gk.GpukitError, "did not converge"),
    ],
)
def test_pagerank_says_what_is_wrong(simulator, sign, options, error, cause):
    graph, _ = gk.sparse.from_edges(EDGES.with_columns(pl.col("weight") * sign), "from", "to", "weight")
    with pytest.raises(error, match=cause):
        gk.sparse.pagerank(graph, **options)
