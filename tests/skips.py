"""Which tests may skip. Those marked `hub` run only when asked for, and `--everything` lets almost none skip."""

import pytest


def pytest_addoption(parser):
    parser.addoption(
        "--everything",
        action="store_true",
        help="also run the tests that download models, and fail any test that skips, unless it is marked cuda",
    )


def pytest_runtest_setup(item):
    options = item.config.option
    if item.get_closest_marker("hub") and not (options.everything or "hub" in options.markexpr):
        pytest.skip("downloads a model: run it with -m hub")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if item.get_closest_marker("cuda") else _refuse_skip(report, item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _refuse_skip((yield), collector.config)


def _refuse_skip(report, config):
    if config.option.everything and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"--everything allows no skip. {report.longrepr[2]}"
    return report
