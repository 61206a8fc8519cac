import contextlib
import os
from pathlib import Path

import psutil
import pytest

# Before torch is imported: bit-identical results are promised at one thread count, and tests run side by side.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["WANDB_ERROR_REPORTING"] = "false"

from tests.gpu.support import real_gpus
from tests.support import run_tiny


def pytest_runtest_setup(item):
    if (marker := item.get_closest_marker("real_gpu")) and not real_gpus():
        pytest.skip(f"needs a real GPU, for {marker.args[0]}")


def _fail_a_skip_in_ci(report):
    """In CI everything is installed."""
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"skipped in CI: {report.longrepr}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if item.get_closest_marker("real_gpu") and not real_gpus() else _fail_a_skip_in_ci(report)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    """A whole file can be skipped while it is imported."""
    return _fail_a_skip_in_ci((yield))


@pytest.fixture(scope="session")
def real_data():
    """A folder with cifar100/ (Parquet) and imagenet-sample/ (class folders)."""
    if not os.environ.get("CIL_TEST_DATA"):
        pytest.skip("set CIL_TEST_DATA to test on real CIFAR-100 and ImageNet files")
    return Path(os.environ["CIL_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def tiny_run(tmp_path_factory):
    """The folder of a finished tiny run of the paper's method. Copy it before changing it."""
    folder = tmp_path_factory.mktemp("tiny") / "run"
    run_tiny(folder, page=True)
    return folder


def _cpu_seconds():
    """Of this process and all that it has started, ended or not."""
    total = 0.0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with contextlib.suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Keeps each test's CPU time, with its ranks' and its fixtures', in .pytest_cache/d/costs/.

    It misses processes that have lost their parent, such as SLURM's jobs.
    """
    before = _cpu_seconds()
    yield
    if cache := getattr(item.config, "cache", None):
        with (cache.mkdir("costs") / "cpu-seconds.tsv").open("a") as file:
            print(f"{_cpu_seconds() - before:.2f}\t{item.nodeid}", file=file)
    return True
