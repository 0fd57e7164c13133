"""Counts of green and red runs under pytest-repeat, and the `disabled` mark.

`@pytest.mark.disabled("reason")` skips a test. With RERUN_DISABLED_TESTS=1 only such tests run,
50 times each, and the outcome is reported without failing the job.
"""

import os
import re
from collections import Counter, defaultdict

import pytest

RERUNS = 50


def pytest_configure(config):
    config.addinivalue_line("markers", "disabled(reason): skipped until its flakiness is fixed")
    rerunning = os.environ.get("RERUN_DISABLED_TESTS") == "1"
    if rerunning:
        config.option.count = RERUNS
    config.pluginmanager.register(Tally(config, rerunning))


class Tally:
    def __init__(self, config, rerunning):
        self.rerunning, self.repeats = rerunning, config.option.count
        self.runs = {}

    def pytest_collection_modifyitems(self, config, items):
        disabled = [item for item in items if item.get_closest_marker("disabled")]
        for item in disabled:
            mark = item.get_closest_marker("disabled")
            if not (reason := mark.args[0] if mark.args else mark.kwargs.get("reason")):
                raise pytest.UsageError(f"{item.nodeid} is disabled without a reason")
            if not self.rerunning:
                item.add_marker(pytest.mark.skip(reason=f"disabled: {reason}"))
        if self.rerunning:
            config.hook.pytest_deselected(items=[item for item in items if item not in disabled])
            items[:] = disabled

    def pytest_runtest_logreport(self, report):
        if report.failed or (report.when == "call" and report.passed):
            self.runs[report.nodeid] = self.runs.get(report.nodeid, True) and report.passed

    def pytest_terminal_summary(self, terminalreporter):
        if self.repeats == 1:
            return
        tests = defaultdict(Counter)
        for run, green in self.runs.items():
            tests[re.sub(rf"-?\d+-{self.repeats}\]$", "]", run).removesuffix("[]")][green] += 1
        terminalreporter.section("green and red runs")
        for name, counts in tests.items():
            green, red = counts[True], counts[False]
            verdict = "flaky" if green and red else "failing" if red else "fixed" * self.rerunning
            terminalreporter.line(f"{green:3} green {red:3} red  {verdict:7} {name}")

    def pytest_sessionfinish(self, session, exitstatus):
        tolerated = pytest.ExitCode.TESTS_FAILED, pytest.ExitCode.NO_TESTS_COLLECTED
        if self.rerunning and exitstatus in tolerated:
            session.exitstatus = pytest.ExitCode.OK
