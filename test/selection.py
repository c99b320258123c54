"""A pytest plug-in that leaves out the slow tests unless `--all` is given.

slow.txt lists them. `python dev.py test --all --mark-slow` writes it anew from measured times.
"""

from collections import Counter
from pathlib import Path

import pytest

LIST = Path(__file__).with_name("slow.txt")
SLOW_SHARE = 0.3  # not a number of seconds, which differs twofold between machines


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="run the slow tests too")
    parser.addoption("--mark-slow", action="store_true", help=f"write {LIST.name} from this run")


def pytest_configure(config):
    if config.option.mark_slow and not hasattr(config, "workerinput"):
        if not config.option.all or config.option.keyword or config.option.file_or_dir:
            raise pytest.UsageError("--mark-slow ranks the whole suite: pass --all and no tests")
        config.pluginmanager.register(Timer())


def pytest_collection_modifyitems(config, items):
    names_tests = config.option.keyword or any("::" in argument for argument in config.args)
    if config.option.all or names_tests:
        return
    slow = set(LIST.read_text(encoding="utf-8").splitlines())
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid in slow])
    items[:] = [item for item in items if item.nodeid not in slow]


class Timer:
    """Times each test with its fixtures."""

    def __init__(self):
        self.seconds = Counter()

    def pytest_runtest_logreport(self, report):
        self.seconds[report.nodeid] += report.duration

    @pytest.hookimpl
    def pytest_sessionfinish(self):
        slow = dict(self.seconds.most_common(int(SLOW_SHARE * len(self.seconds))))
        LIST.write_text("".join(f"{name}\n" for name in sorted(slow)), encoding="utf-8")
