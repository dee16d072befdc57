"""Sparse products equal SciPy's, in every format and dtype."""

import dataclasses
from itertools import product

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import gpukit as gk
from gpukit.sparse import csr

LAYOUTS, ENCODINGS = ["ell", "csr"], ["plain", "dictionary", "constant"]
FORMATS = [f"{layout}+{encoding}" for layout, encoding in product(LAYOUTS, ENCODINGS)]


def whole_numbers(rng, shape, dtype="f8", bound=9):
    """Their sums are exact in any order."""
    real, imaginary = rng.integers(-bound, bound + 1, (2, *np.atleast_1d(shape)))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def with_lengths(lengths, columns, dtype="f8", *, seed=0, bound=4):
    """Columns are unsorted, and some repeat."""
    rng, indptr = np.random.default_rng(seed), np.r_[0, np.cumsum(lengths, dtype=int)]
    arrays = whole_numbers(rng, indptr[-1], dtype, bound), rng.integers(0, columns, indptr[-1]), indptr
    return sp.csr_array(arrays, shape=(len(lengths), columns))


def assert_product(matrix, x=None, format="auto"):
    x = whole_numbers(np.random.default_rng(1), matrix.shape[1]) if x is None else x
    resident = gk.sparse.upload(matrix, format=format)
    np.testing.assert_array_equal(resident @ x, matrix @ x, strict=True)
    return resident


def shrink(monkeypatch, device, **limits):
    monkeypatch.setattr(device, "capabilities", dataclasses.replace(device.capabilities, **limits))


RAGGED = np.random.default_rng(0).integers(0, 20, 300)
LENGTHS = st.lists(
    st.tuples(st.sampled_from([0, 1, 2, 7, 8, 9, 33, 300]), st.sampled_from([1, 2, 31, 32, 70])), min_size=1, max_size=4
).map(lambda runs: np.repeat(*zip(*runs, strict=True)))


@pytest.mark.parametrize("format", FORMATS)
@settings(max_examples=12)
@given(lengths=LENGTHS, columns=st.sampled_from([1, 200, 3000]), seed=st.integers(0, 99))
def test_any_matrix_in_any_format(backend, format, lengths, columns, seed):
    matrix = with_lengths(lengths, columns, seed=seed)
    if format.endswith("constant"):
        matrix.data[:] = -3
    assert assert_product(matrix, format=format).format == format


@pytest.mark.quick
@pytest.mark.parametrize("format", ["ell+plain", "csr+dictionary"])
@pytest.mark.parametrize(
    ("values", "x"), [pair.split() for pair in ["? ?", "i1 i1", "u2 i2", "u8 u8", "f4 f4", "i8 f4", "c8 f8", "c16 c16"]]
)
def test_dtypes_are_scipys(backend, format, values, x):
    matrix = with_lengths(RAGGED, 200, values, bound=100 if values == "i1" else 4)
    assert_product(matrix, whole_numbers(np.random.default_rng(1), 200, x), format)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_integers_keep_every_bit_and_wrap(backend, layout):
    matrix = with_lengths(RAGGED, 200, "i8", bound=2**62)
    assert_product(matrix, whole_numbers(np.random.default_rng(1), 200, "i8", 2**62), layout)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_stored_entries_meet_an_infinity(backend, layout):
    x = np.ones(200)
    x[[0, 5, 199]] = np.inf, np.nan, -np.inf
    assert_product(with_lengths(RAGGED, 200), x, layout)


def test_ell_gives_scipys_very_bits(backend):
    matrix, rng = with_lengths(RAGGED, 200), np.random.default_rng(2)
    matrix.data = rng.normal(size=matrix.nnz)
    assert_product(matrix, rng.normal(size=200), "ell")


def test_long_rows_give_the_same_bits_on_every_run(backend):
    matrix, rng = with_lengths([3, 20_000, 0, 0, 1021, 1024, 2500, 1], 200), np.random.default_rng(2)
    matrix.data, x = rng.random(matrix.nnz), rng.random(200)
    first, second = (gk.sparse.upload(matrix) @ x for _ in range(2))
    np.testing.assert_allclose(first, matrix @ x, rtol=1e-13)
    assert first.tobytes() == second.tobytes()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("vectors", "dtype"), [(0, "f8"), (1, "f8"), (6, "f8"), (2, "c16"), (3, "i2")])
def test_several_vectors(backend, layout, vectors, dtype):
    x = whole_numbers(np.random.default_rng(1), (vectors, 200), dtype).T
    assert_product(with_lengths(RAGGED, 200, dtype), x, layout)


@pytest.mark.parametrize("shape", [(0, 0), (0, 3), (3, 0), (4, 3)])
def test_no_entries(backend, shape):
    assert_product(sp.csr_array(shape), np.full(shape[1], np.nan))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_columns_of_over_24_bits(simulator, layout):
    matrix = with_lengths(RAGGED, 2**24 + 9, "i1")
    assert_product(matrix, np.resize(np.arange(127, dtype="i1"), 2**24 + 9), layout)


@pytest.mark.parametrize("format", ["ell+plain", "csr+dictionary"])
def test_matrix_and_vectors_larger_than_one_binding(device, monkeypatch, format):
    shrink(monkeypatch, device, max_binding_bytes=16_400)
    longest = 60 if format == "ell+plain" else 5000
    matrix = with_lengths(np.r_[RAGGED, longest, np.zeros(4200, int), RAGGED], 2500)
    assert_product(matrix, format=format)
    assert "x_1" in gk.last_run().sources[0]


def stencil(side):
    line = sp.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return sp.kronsum(line, line, format="csr")


def jittered_band(rows=640, width=9):
    rng = np.random.default_rng(0)
    columns = np.arange(rows)[:, None] + 5000 * np.arange(width) + rng.integers(0, 15, (rows, width))
    return sp.csr_array((rng.integers(0, 10**6, columns.size) / 8, columns.ravel(), width * np.arange(rows + 1)))


@pytest.mark.parametrize(
    ("matrix", "format", "reason", "share"),
    [
        (stencil(40), "ell+dictionary", "4-bit codes for its diagonals; it has 2 distinct values", 0.15),
        (jittered_band(), "ell+plain", "4-bit offsets; it has over 256 distinct values", 0.75),
        (abs(with_lengths(np.tile([1] * 31 + [90], 40), 999).sign()) * 0, "csr+constant", "skewed", 0.2),
        (with_lengths([500] * 32, 60_000, bound=999), "csr+plain", "too long for one thread", 0.9),
    ],
    ids=["stencil", "band", "graph", "wide"],
)
def test_auto_chooses_from_the_matrix_and_says_why(backend, matrix, format, reason, share):
    resident, run = assert_product(matrix), gk.last_run()
    assert (run.backend, run.strategy, resident.format) == (backend, format, format)
    assert reason in run.reason
    assert resident.nbytes == run.bytes_read <= share * (12 * matrix.nnz + 4 * matrix.shape[0])


def test_auto_leaves_ell_where_padding_outweighs_csr(simulator):
    matrix = with_lengths(np.tile([10, 10, 10, 14], 100), 60_000, bound=999)
    assert assert_product(matrix).nbytes <= 12 * matrix.nnz + 4 * 401
    assert "more memory" in gk.last_run().reason


@pytest.mark.parametrize(("rare", "format"), [(1, "dictionary"), (255, "dictionary"), (256, "plain")])
def test_rare_values_are_found(backend, rare, format):
    matrix = with_lengths([8] * 3000, 200)
    matrix.data[:] = 0.0
    matrix.data[1 : 1 + rare] = -np.arange(float(rare))  # from minus zero on
    assert assert_product(matrix).format == f"ell+{format}"


def test_a_rare_diagonal_is_found(backend):
    assert_product((stencil(40) + sp.coo_array(([5.0], ([1], [1500])), shape=(1600, 1600))).tocsr(), format="ell")
    assert "diagonals" in gk.last_run().reason


@pytest.mark.parametrize("skew", [1, 12])
def test_common_columns_are_put_side_by_side(backend, monkeypatch, skew):
    monkeypatch.setattr(csr, "_RENUMBERED_COLUMNS", 100)
    matrix, rng = with_lengths(RAGGED, 500), np.random.default_rng(3)
    matrix.indices = rng.permutation(500)[(500 * rng.random(matrix.nnz) ** skew).astype(int)]
    assert_product(matrix, whole_numbers(rng, (500, 2)), "csr")
    assert ("side by side" in gk.last_run().reason) == (skew > 1)


@pytest.mark.parametrize(
    ("matrix", "format", "cause"),
    [
        (with_lengths([1, 5000], 9), "ell", "a row has 5,000 entries"),
        (with_lengths(RAGGED, 9), "constant", "9 distinct values"),
        (with_lengths(RAGGED, 9, bound=999), "csr+dictionary", "over 256 distinct values"),
    ],
)
def test_a_format_that_cannot_apply_raises(simulator, matrix, format, cause):
    with pytest.raises(gk.UnsupportedError, match=cause):
        gk.sparse.upload(matrix, format=format)


@pytest.mark.parametrize("dtype", ["?", "f4", "c16"])
def test_the_cpu_multiplies_blocks_of_rows(dtype):
    matrix = with_lengths(np.r_[0, np.tile(RAGGED, 100), 300_000, 0], 200, dtype)
    x, before = whole_numbers(np.random.default_rng(1), (200, 2), "i1"), gk.transfers()
    with gk.Config(backend="cpu"):
        resident = assert_product(matrix, x, "ell")
        np.testing.assert_array_equal((resident @ gk.to_device(x[:, 0])).to_numpy(), matrix @ x[:, 0], strict=True)
    assert (gk.last_run().backend, gk.last_run().strategy, gk.transfers()) == ("cpu", "scipy", before)
