"""Sparse products against cuSPARSE, as CuPy and PyTorch call it."""

import warnings
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from statistics import geometric_mean
from typing import Any

import cupy
import cupyx.scipy.sparse
import numpy as np
from scipy.sparse import csr_array

import gpukit as gk
from benchmarks import sparse_matrices as make
from benchmarks.measure import ms, print_table, timed, verdict

type Case = tuple[str, float, Callable[[], csr_array]]

_PRODUCTS = 10


def main_cases(share: float) -> list[Case]:
    rows, cube = int(share * 2**22), share ** (1 / 3)
    return [
        ("7-point stencil", 3, lambda: make.stencil(round(230 * cube), 7)),
        ("27-point stencil", 4, lambda: make.stencil(round(150 * cube), 27)),
        ("Banded, 27 a row", 1.7, lambda: make.banded(rows, 27)),
        ("Banded, 5 a row", 1.6, lambda: make.banded(4 * rows, 5)),
        ("R-MAT graph", 1.5, lambda: make.rmat(rows.bit_length())),
        ("Uniform random, 16 a row", 1.1, lambda: make.uniform(rows, rows, 16)),
    ]


def other_cases(share: float) -> list[Case]:
    rows, rng = int(share * 2**20), np.random.default_rng(0)
    makers = {
        "Diagonal": lambda: make.runs(np.ones(8 * rows, int)),
        "Runs of 1 to 40": lambda: make.runs(rng.integers(1, 41, rows)),
        "Dense rows of 10,000": lambda: make.runs(np.full(rows // 512, 10_000)),
        "One row with half the entries": lambda: make.runs(np.r_[4 * rows, np.ones(4 * rows, int)]),
        "Random, 0 to 8 a row": lambda: make.scattered(rng.integers(0, 9, 4 * rows)),
        "Random, 99% of rows empty": lambda: make.scattered(100 * (rng.random(8 * rows) < 0.01)),
        "Random, 1,000 columns": lambda: make.uniform(2 * rows, 1000, 8),
        "Random, 1,000 rows": lambda: make.uniform(1000, 4 * rows, rows // 64),
        "Medium R-MAT": lambda: make.rmat(17),
        "Small R-MAT": lambda: make.rmat(11),
        "Small stencil": lambda: make.stencil(16, 7),
        "Tiny random": lambda: make.uniform(100, 100, 5),
    }
    return [(name, 0.9, maker) for name, maker in makers.items()]


def finished[T](work: Callable[[], T], repeats: int = 1) -> tuple[float, T]:
    """The wall time of a call, when the device is awaited once after several."""

    def run() -> T:
        for _ in range(repeats):
            result = work()
        cupy.cuda.Device().synchronize()
        return result

    seconds, result = timed(run, budget=0.03)
    return seconds / repeats, result


def peer_products(arrays: list[Any], shape: tuple[int, int], x: Any) -> Iterator[Callable[[], Any]]:
    """CuPy's and, if it is installed, PyTorch's."""
    data, indices, indptr = arrays
    matrix = cupyx.scipy.sparse.csr_matrix((data, indices, indptr), shape)
    matrix.has_canonical_format = True
    yield lambda: matrix @ x
    if find_spec("torch"):
        import torch

        with warnings.catch_warnings(action="ignore"):  # that its sparse tensors are in beta
            tensor = torch.sparse_csr_tensor(*map(torch.from_dlpack, (indptr, indices, data)), shape)
        vector = torch.from_dlpack(x)
        yield lambda: torch.mv(tensor, vector)


def _results(cases: list[Case], uploads: list[list[str]], *, with_mean: bool) -> Iterator[list[str]]:
    gains = []
    for name, target, build in cases:
        host = build()
        arrays, x = (host.data, host.indices, host.indptr), np.random.default_rng(1).random(host.shape[1])
        our_upload, matrix = finished(lambda host=host: gk.sparse.upload(host))
        their_upload, copies = finished(lambda arrays=arrays: list(map(cupy.asarray, arrays)))
        resident = gk.to_device(x)
        with gk.no_downloads():
            ours, y = finished(lambda matrix=matrix, resident=resident: matrix @ resident, _PRODUCTS)
        peers = [finished(peer, _PRODUCTS) for peer in peer_products(copies, host.shape, cupy.asarray(x))]
        for _, answer in peers:
            assert np.allclose(y.to_numpy(), cupy.asnumpy(cupy.from_dlpack(answer)), rtol=1e-11, atol=1e-12), name
        theirs = [seconds for seconds, _ in peers]
        gains.append(gain := min(theirs) / ours)
        times = [*map(ms, theirs), ""][:2]
        yield [
            name,
            f"{host.nnz:,}",
            matrix.format,
            *times,
            ms(ours),
            f"{gain:.2f}x",
            verdict(f"{target}x", gain >= target),
        ]
        slowdown, share = our_upload / their_upload, matrix.nbytes / sum(array.nbytes for array in arrays)
        row = [name, ms(their_upload), ms(our_upload), f"{slowdown:.2f}", verdict("2", slowdown <= 2)]
        uploads.append([*row, f"{share:.0%}", verdict("100%", share <= 1)])
    if with_mean:
        mean = geometric_mean(gains)
        yield ["Geometric mean", *[""] * 5, f"{mean:.2f}x", verdict("2x", mean >= 2)]


def main(rows: int) -> None:
    cupy.random.seed(0)
    uploads: list[list[str]] = []
    header = ["Matrix", "Non-zeros", "Format", "CuPy, ms", "PyTorch, ms", "gpukit, ms", "Speed-up", "Target"]
    title = f"Sparse products, Float64, vector on the device, mean of {_PRODUCTS}"
    print_table(title, header, _results(main_cases(rows / 1e8), uploads, with_mean=True))
    print_table("Sparse products, other shapes", header, _results(other_cases(rows / 1e8), uploads, with_mean=False))
    header = ["Matrix", "`cupy.asarray`, ms", "gpukit, ms", "gpukit / CuPy", "Target", "Memory / CSR's", "Target"]
    print_table("Sparse upload, conversion included", header, uploads)
    cupy.get_default_memory_pool().free_all_blocks()
