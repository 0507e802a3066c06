"""The examples, and the code in the README and the manual, run as they are printed."""

import re
import runpy
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import pytest
from models import HAS_ECOS
from pytest import approx

ROOT = Path(__file__).parents[1]
NUMBER = re.compile(r"-?\d+(?:\.\d+)?(?:e[+-]\d+)?")
PAGES = [
    path
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    if "```python" in path.read_text()
]
EXPECTED_OUTPUT = {
    "quick_start": "\nOK.",
    "paper_models": "(D^il)",
    "lecture_svm": "Certified optimal",
    "new_loss": "certified True",
    "quantiles": "Solution: optimal,",
    "monotone": "monotone Solution: optimal,",
    "catch_a_solver": "plain SCS is wrong",
}


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    matplotlib.use("agg")
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    yield
    plt.close("all")


@pytest.mark.parametrize(
    "name", sorted({path.stem for path in ROOT.glob("examples/*.py")} - {"cars"})
)
def test_example_prints_its_expected_result(name, capsys):
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    output = capsys.readouterr().out
    assert EXPECTED_OUTPUT[name] in output
    assert ("NOT OK" in output) == (name == "catch_a_solver")


def is_same_output(actual, expected):
    """Whether the words are equal and the numbers agree to 6 digits.

    Residuals, which are printed with an exponent, depend on the machine and agree to 1e-4.
    """
    if NUMBER.sub("#", actual).split() != NUMBER.sub("#", expected).split():
        return False
    return all(
        float(number) == approx(float(reference), rel=1e-6, abs=1e-4 if "e" in reference else 0)
        for number, reference in zip(NUMBER.findall(actual), NUMBER.findall(expected), strict=True)
    )


@pytest.mark.parametrize(
    ("old", "new"), [("21.196", "21.197"), ("21.196", "-21.196"), ("60", "61"), ("e-16", "e-03")]
)
def test_output_comparison_detects_a_changed_number(old, new):
    expected = "value 21.196, gap 2.8e-16, 60 support vectors"
    assert is_same_output(expected.replace("2.8e-16", "1.1e-12"), expected)
    assert not is_same_output(expected.replace(old, new), expected)


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.name)
def test_code_blocks_print_the_documented_words_and_numbers(page, capsys):
    namespace = {}
    for code, expected in re.findall(
        r"```python\n(.*?)```(?:\n+```text\n(.*?)```)?", page.read_text(), re.S
    ):
        exec(code, namespace)
        output = capsys.readouterr().out
        if expected and (HAS_ECOS or "ECOS" not in expected):
            assert is_same_output(output, expected), output


def test_the_mathematics_page_names_tests_that_exist():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/test_*.py"))
    test_names = re.findall(r"`(test_\w+)`", (ROOT / "docs" / "mathematics.md").read_text())
    assert test_names and [name for name in test_names if f"def {name}" not in tests] == []
