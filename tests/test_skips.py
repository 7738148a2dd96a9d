import pytest

SAMPLE = """
import pytest

@pytest.mark.hub
def test_download(): pass

@pytest.mark.skip(reason="needs a font")
def test_font(): pass

@pytest.mark.cuda
def test_gpu(): pytest.skip("needs a CUDA device")
"""


@pytest.mark.parametrize(
    ("flags", "outcomes"),
    [
        ([], {"skipped": 3}),
        (["-m", "hub"], {"passed": 1}),
        (["--everything"], {"passed": 1, "errors": 1, "skipped": 1}),
    ],
)
def test_downloads_are_asked_for_and_ci_allows_no_skip_but_for_a_gpu(pytester, flags, outcomes):
    pytester.makepyfile(SAMPLE)
    pytester.runpytest("-p", "skips", "-W", "ignore", *flags).assert_outcomes(**outcomes)
