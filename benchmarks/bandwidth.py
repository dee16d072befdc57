"""Kernel time on ten times the rows, against the card's read bandwidth, against wgpu and against CuPy."""

from collections.abc import Callable, Iterator, Sequence
from statistics import median

import cupy
import polars as pl

import gpukit as gk
from benchmarks import data, queries
from benchmarks.measure import check, kernel_time, ms, print_table, timed, verdict

_READ = r"""
extern "C" __global__ void read_all(const uint4* __restrict__ data, unsigned long long n, unsigned* out) {
  unsigned seen = 0;
  #pragma unroll 4
  for (unsigned long long i = blockIdx.x * blockDim.x + threadIdx.x; i < n; i += gridDim.x * blockDim.x) {
    uint4 v = data[i];
    seen ^= v.x ^ v.y ^ v.z ^ v.w;
  }
  if (seen == 0x12345678) *out = seen;
}"""


def _device_seconds(launch: Callable[[], object]) -> float:
    times = []
    for _ in range(11):
        start, stop = cupy.cuda.Event(), cupy.cuda.Event()
        start.record()
        launch()
        stop.record()
        stop.synchronize()
        times.append(cupy.cuda.get_elapsed_time(start, stop) / 1e3)
    return median(times)


def read_bandwidth(nbytes: int) -> float:
    """Bytes a second of a kernel that only reads, at the best of several grids."""
    words, out = cupy.arange(nbytes // 4, dtype=cupy.uint32) * 2654435761, cupy.zeros(1, cupy.uint32)
    kernel, units = cupy.RawKernel(_READ, "read_all"), cupy.cuda.Device().attributes["MultiProcessorCount"]
    arguments = (words, cupy.uint64(nbytes // 16), out)
    return nbytes / min(
        _device_seconds(lambda n=n: kernel((units * n,), (512,), arguments)) for n in (2, 4, 8, 32, 128)
    )


def _kernels(frame: pl.DataFrame, works: Sequence[queries.Work], bandwidth: float) -> Iterator[list[str]]:
    has_wgpu = any(device.backend == "wgpu" and device.available and not device.emulated for device in gk.devices())
    tables = []
    for backend in ("cuda", "wgpu")[: 1 + has_wgpu]:
        with gk.Config(backend=backend):
            tables.append(gk.upload(frame))
    for work in works:
        want = work.query(frame.lazy()).collect(engine="streaming")
        measured = [kernel_time(work.query(table)) for table in tables]
        for _, _, answer in measured:
            check(answer, want)
        (cuda, run, _), wgpu = measured[0], measured[-1][0]
        share = run.bytes_read / cuda / bandwidth
        row = [work.name, f"{run.bytes_read / run.rows:g}", ms(cuda), f"{share:.0%}", verdict("90%", share >= 0.9)]
        yield row + (
            [ms(wgpu), f"{wgpu / cuda:.2f}", verdict("1.25", wgpu <= 1.25 * cuda)] if has_wgpu else ["", "", ""]
        )


def _against_cupy(column: pl.Series) -> Iterator[list[str]]:
    table, array = (
        gk.upload(column.to_frame()),
        cupy.concatenate([cupy.asarray(part.to_numpy()) for part in column.get_chunks()]),
    )
    fused = cupy.ReductionKernel(
        "int64 n, int64 t", "int64 total", "n > t ? n : 0", "a + b", "total = a", "0", "filter_sum"
    )
    cupy._core.set_reduction_accelerators(["cub"])
    ours, answer = timed(lambda: queries.INTEGER_FILTER_SUM.query(table).collect())
    peers = {
        "`n[n > t].sum()`": lambda: array[array > 30_000].sum().item(),
        "`(n * (n > t)).sum()`": lambda: (array * (array > 30_000)).sum().item(),
        "a fused `ReductionKernel`": lambda: fused(array, 30_000).item(),
        "the same, in two levels": lambda: fused(array.reshape(1000, -1), 30_000, axis=1).sum().item(),
    }
    for name, peer in peers.items():
        seconds, total = timed(peer)
        assert total == answer.item()
        yield [name, ms(seconds), ms(ours), f"{seconds / ours:.1f}x", verdict("2x", seconds >= 2 * ours)]
    seconds, _ = timed(lambda: array.sum().item())
    yield ["`n.sum()` with no filter, a floor for CuPy", ms(seconds), ms(ours), f"{seconds / ours:.1f}x", ""]


def main(rows: int) -> None:
    def tenfold(frame: pl.DataFrame) -> pl.DataFrame:
        return pl.concat([frame] * 10, rechunk=False)

    def results() -> Iterator[list[str]]:
        yield from _kernels(numbers, [queries.SUM, queries.FILTER_SUM, queries.INTEGER_FILTER_SUM], bandwidth)
        task = data.groupby_task(rows).select("id1", "id2", "id4", "v1", "v2", "v3")
        yield from _kernels(tenfold(task), [queries.Q1, queries.Q2, queries.Q4], bandwidth)

    numbers, bandwidth = tenfold(data.numbers(rows)), read_bandwidth(80 * rows)
    header = ["Work", "Bytes a row", "CUDA, ms", "Of bandwidth", "Target", "wgpu, ms", "wgpu / CUDA", "Target"]
    print_table(f"Kernel time, {10 * rows:,} rows; the card reads {bandwidth / 1e12:.2f} TB/s", header, results())
    header = ["CuPy on the Int64 array", "CuPy, ms", "gpukit, ms", "Speed-up", "Target"]
    print_table(
        f"Filter + sum of {10 * rows:,} Int64 values below 65,536, wall time", header, _against_cupy(numbers["n"])
    )
    cupy.get_default_memory_pool().free_all_blocks()
