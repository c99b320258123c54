"""A pytest plug-in that leaves out the slow tests unless `--all` is given.

slow.txt lists them. `python dev.py test --all --mark-slow` writes it anew from measured times.
"""

from pathlib import Path

import pytest

LIST = Path(__file__).with_name("slow.txt")
SLOW_SECONDS = 1.3


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the slow tests too")
    parser.addoption("--mark-slow", action="store_true", help=f"write {LIST.name} from this run")


def pytest_configure(config):
    if config.option.mark_slow and not hasattr(config, "workerinput"):
        config.pluginmanager.register(Timer())


def pytest_collection_modifyitems(config, items):
    names_tests = config.option.keyword or any("::" in argument for argument in config.args)
    if config.option.all or names_tests:
        return
    slow = set(LIST.read_text(encoding="utf-8").splitlines())
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid in slow])
    items[:] = [item for item in items if item.nodeid not in slow]


class Timer:
    """Times each test with its fixtures. A test that does not run keeps its place in the list."""

    def __init__(self):
        self.seconds = {}

    def pytest_runtest_logreport(self, report):
        self.seconds[report.nodeid] = self.seconds.get(report.nodeid, 0) + report.duration

    @pytest.hookimpl
    def pytest_sessionfinish(self):
        slow = set(LIST.read_text(encoding="utf-8").splitlines()) - self.seconds.keys()
        slow |= {name for name, seconds in self.seconds.items() if seconds > SLOW_SECONDS}
        LIST.write_text("".join(f"{name}\n" for name in sorted(slow)), encoding="utf-8")
