"""Timing, and the benchmarks' output format."""

import statistics
import time
from collections.abc import Callable
from pathlib import Path


def measure_seconds(work: Callable[[], object]) -> float:
    """Return the wall time of one call of `work`."""
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def measure_medians(runs: int, *measures: Callable[[], float]) -> list[float]:
    """Return each measure's median. They alternate, so that a change in load affects all alike."""
    samples = [[measure() for measure in measures] for _ in range(runs + 1)]
    # The first round only warms the caches.
    return [statistics.median(column) for column in zip(*samples[1:], strict=True)]


def measure_median_seconds(work: Callable[[], object], runs: int = 5) -> float:
    """Return the median wall time of `work`, after one warm-up call."""
    return measure_medians(runs, lambda: measure_seconds(work))[0]


def read_peak_memory_mb(pid: int) -> float:
    """Return the peak resident memory of the process `pid`."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def print_ratio(
    name: str, seconds: float, baseline_name: str, baseline_seconds: float | None = None
) -> None:
    """Print two times and their ratio, or only the first if there is no `baseline_seconds`."""
    if baseline_seconds is None:
        print_measurement(name, seconds, "s")
        return
    speedup = baseline_seconds / seconds
    print(
        f"{name}: {seconds:.4g} s; {baseline_name}: {baseline_seconds:.4g} s; {speedup:.2f}x",
        flush=True,
    )


def print_measurement(name: str, value: float, unit: str) -> None:
    print(f"{name}: {value:.4g} {unit}", flush=True)
