"""The page in a real browser, driven over the DevTools protocol."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest

from harness.report import write_report
from tests.reports.material import invent_run

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
MEASURE = """
document.querySelectorAll("details").forEach(part => part.open = true);
const all = selector => [...document.querySelectorAll(selector)], box = part => part.getBoundingClientRect();
const outside = (a, b) => a.left < b.left - 1 || a.right > b.right + 1 || a.top < b.top - 1 || a.bottom > b.bottom + 1;
({
  scripts: document.scripts.length,
  scrolling: [document.documentElement, ...all(".scroll")].filter(part => part.scrollWidth > part.clientWidth).length,
  clipped: all("svg text").filter(text => outside(box(text), box(text.closest("svg")))).map(text => text.textContent),
  smallest: Math.min(...all("svg text").map(text => parseFloat(getComputedStyle(text).fontSize) * Math.hypot(
    text.getScreenCTM().a, text.getScreenCTM().b))),
  text: document.body.innerText,
})"""
pytestmark = [pytest.mark.system, pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")]


class Browser:
    def __init__(self, process):
        self.process, self.events, self.session, self.unread = process, [], {}, b""

    def receive(self):
        while b"\0" not in self.unread:
            more = self.process.stdout.read1()
            assert more, "Chromium has ended"
            self.unread += more
        message, _, self.unread = self.unread.partition(b"\0")
        self.events.append(json.loads(message))
        return self.events[-1]

    def call(self, method, **params):
        self.process.stdin.write(
            json.dumps({"id": 1, "method": method, "params": params} | self.session).encode() + b"\0"
        )
        self.process.stdin.flush()
        while "id" not in (message := self.receive()):
            pass
        return message["result"]

    def heard(self, *methods):
        return [event["params"] for event in self.events if event.get("method") in methods]


@contextmanager
def laptop_tab(profile):
    flags = [*FLAGS.split(), "--disable-component-update", "--remote-debugging-pipe", f"--user-data-dir={profile}"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    command = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", CHROMIUM, *flags]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            browser = Browser(process)
            target = browser.call("Target.createTarget", url="about:blank")
            browser.session = browser.call("Target.attachToTarget", flatten=True, **target)
            for domain in "Page", "Network", "Log", "Runtime":
                browser.call(f"{domain}.enable")
            browser.call(
                "Emulation.setDeviceMetricsOverride", width=1280, height=800, deviceScaleFactor=1, mobile=False
            )
            yield browser
        finally:
            process.terminate()


def test_pages_load_alone_without_errors_and_fit_a_laptop(analysed_run, tmp_path):
    for name, two in ("=1+1", 0.5), ("a_b%", 1):
        invent_run(tmp_path / name, [80.0, 70.0 + two], {"method.lambda2": two})
    invent_run(tmp_path / "published", [70.0] * 10, {"method.view_bank": 8}, "cifar100-b0-10", images=1000)
    comparison = write_report([tmp_path, analysed_run], tmp_path / "comparison.html")
    with laptop_tab(tmp_path / "profile") as tab:
        for page in analysed_run / "report.html", comparison:
            tab.events.clear()
            tab.call("Page.navigate", url=page.as_uri())
            while not tab.heard("Page.loadEventFired"):
                tab.receive()
            seen = tab.call("Runtime.evaluate", expression=MEASURE, returnByValue=True)["result"]["value"]
            requests = [sent["request"]["url"] for sent in tab.heard("Network.requestWillBeSent")]
            assert [url for url in requests if not url.startswith("data:")] == [page.as_uri()]
            assert tab.heard("Log.entryAdded", "Runtime.exceptionThrown", "Runtime.consoleAPICalled") == []
            assert (seen["scripts"], seen["scrolling"], seen["clipped"]) == (0, 0, [])
            assert seen["smallest"] >= 9.5  # pixels
            assert all(name in seen["text"] for name in ("<script>", "=1+1", "a_b%"))
