"""What goes into a sparse product, what comes out, and what is refused."""

import bz2
import gc
import gzip
import subprocess
import sys
import weakref

import numpy as np
import polars as pl
import pytest
import scipy.io
import scipy.sparse as sp
from polars.testing import assert_series_equal
from scipy.sparse.linalg import aslinearoperator, cg, eigsh
from test_sparse import RAGGED, assert_product, stencil, with_lengths

import gpukit as gk

pytestmark = pytest.mark.usefixtures("simulator")

MATRIX, X = with_lengths(RAGGED[:20], 30), np.arange(30.0)


def test_importing_gpukit_leaves_scipy_out():
    subprocess.run([sys.executable, "-c", "import sys, gpukit.sparse; assert 'scipy' not in sys.modules"], check=True)


@pytest.mark.parametrize("kind", ["csc_array", "coo_array", "bsr_array", "dia_array", "dok_array", "lil_matrix"])
def test_every_scipy_format(kind):
    assert_product(getattr(sp, kind)(MATRIX.copy()))


def test_duplicates_and_stored_zeros_survive_conversion():
    assert_product(sp.coo_array((np.int8([100, 100]), ([1, 1], [0, 0]))), np.ones(1))
    assert_product(sp.dia_array(([[0.0, 1.0]], [0]), shape=(2, 2)), np.array([np.inf, 1]))


def test_csr_arrays_of_any_kind():
    matrix = gk.sparse.upload((np.array([1, 0, 2], ">f4")[::2], [2, 0], np.uint64([0, 1, 2])), shape=(2, 3))
    np.testing.assert_array_equal(matrix @ np.float16([1, 2, 3]), np.float32([3, 2]), strict=True)


@pytest.mark.parametrize("content", [stencil(3), np.eye(9)], ids=["symmetric", "dense"])
def test_a_matrix_market_file(tmp_path, content):
    scipy.io.mmwrite(tmp_path / "a.mtx", content)
    np.testing.assert_array_equal(gk.sparse.upload(tmp_path / "a.mtx") @ X[:9], content @ X[:9])


MARKET = "%%MatrixMarket matrix coordinate real general\n% Müller\n2 2 3\n1 1 1.5\n2 1 -3E2\n1 2 4\n"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("windows.mtx", MARKET.replace("\n", "\r\n").encode("utf-8-sig")),
        ("latin.mtx", MARKET.encode("latin-1")),
        ("unended.mtx", MARKET[:-1].encode() + b" "),
        ("spaced.mtx", MARKET.replace(" ", "\t").replace("\n", " \n\n ").encode()),
        ("packed.mtx.gz", gzip.compress(MARKET.encode())),
        ("packed.mtx.bz2", bz2.compress(MARKET.encode())),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_file_however_it_was_saved(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert (gk.sparse.upload(tmp_path / name) @ [1, 10]).tolist() == [41.5, -300]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("1.5", "1,5", "line 4 is '1 1 1,5'"),
        ("3E2", "3D2", "line 5 is '2 1 -3D2'"),
        ("1.5", "1.5 2", "line 4 is '1 1 1.5 2'"),
        ("1 2 4", "1 2.0 4", "line 6 is '1 2.0 4'"),
        ("real", "integer", "line 4 is '1 1 1.5', and with 'coordinate integer'"),
        ("general", "symmetric", r"both \(1, 2\) and \(2, 1\)"),
        ("2 2 3", "2 2 4", "Truncated"),
        ("%%", "Title\n%%", "starts with 'Title"),
    ],
)
def test_a_file_is_refused_rather_than_misread(tmp_path, old, new, cause):
    (tmp_path / "a.mtx").write_text(MARKET.replace(old, new), encoding="utf-8")
    with pytest.raises(ValueError, match=rf"a\.mtx: .*{cause}"):
        gk.sparse.upload(tmp_path / "a.mtx")


def test_a_series_gives_a_series():
    assert_series_equal(gk.sparse.upload(MATRIX) @ pl.Series("x", X), pl.Series("x", MATRIX @ X))


@pytest.mark.quick
def test_an_array_stays_on_the_device(backend):
    with gk.Config(backend=backend):
        matrix, x = gk.sparse.upload(MATRIX), gk.to_device(X)
    with gk.no_downloads():
        transposed, before = matrix.T, gk.transfers()
        back = transposed @ (matrix @ x)
    assert gk.transfers() == before
    np.testing.assert_array_equal(back.to_numpy(), MATRIX.T @ (MATRIX @ X))
    assert (matrix.T is transposed, back.backend) == (True, backend)


def test_the_run_and_the_ledger_count_the_vectors():
    matrix, before = gk.sparse.upload(MATRIX), gk.transfers()
    matrix @ X
    run = gk.last_run()
    assert gk.transfers() - before == gk.Transfers(uploads=1, bytes_uploaded=240, downloads=1, bytes_downloaded=160)
    assert (run.rows, run.bytes_uploaded, run.bytes_downloaded, run.fallbacks) == (20, 240, 160, ())


@pytest.mark.parametrize("name", ["simulator", "cpu"])
def test_a_matrix_is_a_snapshot_and_goes_with_its_last_reference(name):
    source = MATRIX.copy()
    with gk.Config(backend=name):
        matrix = gk.sparse.upload(source)
    source.data[:], source.indices[:] = 0, 0
    np.testing.assert_array_equal(matrix.T @ (matrix @ X), MATRIX.T @ (MATRIX @ X))
    alive = weakref.ref(matrix)
    gc.disable()
    try:
        del matrix
        assert alive() is None
    finally:
        gc.enable()


def test_scipys_solvers_take_it():
    host = stencil(5)
    operator = aslinearoperator(gk.sparse.upload(host))
    solution, failed = cg(operator, X[:25], rtol=1e-12)
    assert not failed
    np.testing.assert_allclose(host @ solution, X[:25], atol=1e-9)
    np.testing.assert_allclose(eigsh(operator, 1)[0], np.linalg.eigvalsh(host.toarray())[-1])


def test_the_operators_adjoint_is_conjugated():
    host, x = with_lengths(RAGGED[:20], 30, "c16"), X[:20] + 1j
    np.testing.assert_array_equal(aslinearoperator(gk.sparse.upload(host)).H @ x, host.conj().T @ x)


@pytest.mark.parametrize(
    ("data", "indices", "indptr", "cause"),
    [
        ([1, 2], [0, 1], [0, 2], "indptr has length 2, and 2 rows need 3"),
        ([1, 2], [0], [0, 1, 2], "indices has length 1, and data has 2"),
        ([1, 2], [0, 1], [0, 1, 3], "indptr runs from 0 to 3"),
        ([1, 2], [0, 1], [1, 1, 2], "indptr runs from 1"),
        ([1, 2], [0, 1], [0, 3, 2], "indptr decreases at row 1"),
        ([1, 2], [0, 3], [0, 1, 2], "column index 3 of entry 1 is out of range"),
        ([1, 2], [-1, 0], [0, 1, 2], "column index -1 of entry 0"),
        ([1, 2], [0, 2**32], [0, 1, 2], "column index 4294967296"),
        ([[1, 2]], [0, 1], [0, 1, 2], "data must have one dimension"),
    ],
)
def test_malformed_arrays_are_refused_before_any_transfer(data, indices, indptr, cause):
    before = gk.transfers()
    with pytest.raises(ValueError, match=cause):
        gk.sparse.upload((data, indices, indptr), shape=(2, 3))
    assert gk.transfers() == before


@pytest.mark.parametrize(
    ("kind", "array"), [("csr", "indices"), ("csc", "indices"), ("coo", "row"), ("coo", "col"), ("bsr", "indices")]
)
def test_a_damaged_scipy_matrix_is_refused(kind, array):
    damaged = MATRIX.asformat(kind, copy=True)
    getattr(damaged, array)[3] = 10**9
    with pytest.raises(ValueError, match="index"):
        gk.sparse.upload(damaged)


@pytest.mark.parametrize(
    ("matrix", "options", "error", "cause"),
    [
        (np.eye(2), {}, TypeError, "not ndarray"),
        (([1], [0], [0, 1]), {}, ValueError, "shape="),
        (([1], [0], [0, 1]), {"shape": (1, -1)}, ValueError, "two dimensions"),
        (([1], [0.0], [0, 1]), {"shape": (1, 1)}, TypeError, "indices must hold integers"),
        ((["a"], [0], [0, 1]), {"shape": (1, 1)}, TypeError, "numbers"),
        ((pl.Series([None], dtype=int), [0], [0, 1]), {"shape": (1, 1)}, ValueError, "data has nulls"),
        (sp.coo_array(np.ones(3)), {}, ValueError, "two dimensions"),
        (MATRIX, {"shape": (2, 2)}, ValueError, "the matrix has shape"),
        (MATRIX, {"format": "ell+csr"}, ValueError, "format must be"),
        (MATRIX, {"format": None}, TypeError, "format must be"),
        ("missing.mtx", {}, FileNotFoundError, "missing.mtx"),
    ],
)
def test_bad_arguments_are_refused(matrix, options, error, cause):
    with pytest.raises(error, match=cause):
        gk.sparse.upload(matrix, **options)


@pytest.mark.parametrize(
    ("x", "error", "cause"),
    [
        (X[:29], ValueError, r"shape \(29,\), and a matrix with 30 columns"),
        (2.0, ValueError, "shape"),
        (np.ones((30, 1, 1)), ValueError, "shape"),
        (pl.Series([None, *X[1:]]), ValueError, "null"),
        (pl.DataFrame({"a": [None, *X[1:]]}), ValueError, "column 'a' of x has nulls"),
        (pl.Series(X).cast(pl.Decimal(9, 2)), TypeError, "x is Decimal"),
        (pl.LazyFrame({"a": X}), TypeError, "to_device"),
        (["a"] * 30, TypeError, "numbers"),
        (np.ma.array(X), TypeError, "mask"),
        (MATRIX.T, TypeError, "dense"),
    ],
)
def test_a_bad_vector_is_refused(x, error, cause):
    with pytest.raises(error, match=cause):
        gk.sparse.upload(MATRIX) @ x


def test_a_vector_on_another_backend_is_refused():
    with gk.Config(backend="cpu"):
        x = gk.to_device(X)
    with pytest.raises(ValueError, match="the matrix is on simulator"):
        gk.sparse.upload(MATRIX) @ x
