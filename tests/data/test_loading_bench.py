"""The loading benchmark's report. Its figures are for benchmarks, and no test asserts a speed."""

import json
import os
import subprocess
import sys

import pytest

from harness.speed import loading
from harness.speed.loading import measure_loading
from tests.data.material import needs_ffcv


@pytest.mark.system
def test_without_ffcv_its_rows_are_left_out_with_the_reason(tiny, monkeypatch):
    monkeypatch.setitem(sys.modules, "ffcv", None)
    monkeypatch.delitem(sys.modules, "sharding.packs.ffcv_adapter", raising=False)
    report = json.loads(json.dumps(measure_loading(str(tiny), seconds=0.01)))
    ours = {"folder", "folder_reduced", "webdataset", "webdataset_256"}
    assert set(report["images_per_core_second"]) == {"imagefolder_pil", *ours}
    assert {ratio["row"] for ratio in report["ratios"]} == ours
    assert all(ratio["range"][0] <= ratio["ratio"] <= ratio["range"][1] for ratio in report["ratios"])
    under_gil = {(figure["row"], figure["images_a_rank"]) for figure in report["microseconds_under_gil"]}
    assert under_gil == {(row, images) for row in ("folder", "webdataset") for images in (256, 32)}
    assert [[len(row) for row in rows] for _, rows in loading.loading_tables(report)] == [[4] * 4, [3] * 4]
    assert report["images"] == 24 and "install-ffcv.sh" in report["left_out"]["ffcv_256"]


def test_the_clock_counts_the_time_of_other_processes():
    burn = (
        "import time; input(); start = time.process_time()\nwhile time.process_time() < start + 0.2: pass\ninput('.')"
    )
    with subprocess.Popen([sys.executable, "-c", burn], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        clock = loading._clock_with_workers()
        start = clock()
        os.write(child.stdin.fileno(), b"\n")
        child.stdout.read(1)
        spent = clock() - start
        child.kill()
    assert spent >= 0.2


@needs_ffcv
@pytest.mark.system
def test_with_ffcv_our_path_is_compared_with_the_stock_one(tiny):
    report = measure_loading(str(tiny), seconds=0.01)
    assert (report["ratios"][-1]["against"], report["left_out"]) == ("stock_ffcv_256", {})
