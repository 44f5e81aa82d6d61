"""Checks that doctests cannot make: the API page, the links, and the tutorial's commands."""

import re
import shlex
from importlib import import_module
from pathlib import Path
from types import ModuleType

import pytest

import gramfit

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"
NUMBER = r"\d+(?:\.\d+)?(?:e-?\d+)?"


def read_page(file_name):
    return (DOCS_DIRECTORY / file_name).read_text("utf-8")


def list_public_names(module):
    return [name for name in module.__all__ if not isinstance(getattr(module, name), ModuleType | str)]


def test_api_page_links_exactly_the_public_names():
    sections = dict(section.split("\n", 1) for section in read_page("api.md").split("\n## ")[1:])
    namespaces = [name for name in gramfit.__all__ if isinstance(getattr(gramfit, name), ModuleType)]
    assert sections.keys() == {"gramfit", *(f"gramfit.{name}" for name in namespaces)}
    for module_name, section in sections.items():
        module = import_module(module_name)
        linked_names = re.findall(r"\[`(\w+)`\]", section)
        if module is gramfit.assess:  # it re-exports gramfit.bounds, which has its own section
            linked_names += gramfit.bounds.__all__
        assert sorted(linked_names) == sorted(list_public_names(module))
        assert all(callable(getattr(module, name)) for name in linked_names)


@pytest.mark.parametrize("page", sorted(path.name for path in DOCS_DIRECTORY.glob("*.md")))
def test_anchor_links_resolve_to_headings(page):
    for target_page, anchor in re.findall(r"\]\(([\w-]+\.md)?#([^)]+)\)", read_page(page)):
        headings = re.findall(r"^#+ (.*)", read_page(target_page or page), re.MULTILINE)
        assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def assert_certificate_matches(actual_line, expected_line):
    """The solver's last iterate depends on the CPU's rounding, so only the stated guarantees are compared."""
    assert re.sub(NUMBER, "", actual_line) == re.sub(NUMBER, "", expected_line)
    violation, primal, dual = map(float, re.findall(NUMBER, actual_line))
    _, expected_primal, expected_dual = map(float, re.findall(NUMBER, expected_line))
    assert violation <= gramfit.SVC().tol
    assert primal == pytest.approx(expected_primal, rel=1e-4)
    assert dual == pytest.approx(expected_dual, rel=1e-4)
    assert max(dual, expected_dual) <= min(primal, expected_primal)  # both intervals contain the optimum


def test_tutorial_commands_print_the_documented_output(run_cli):
    transcript = "".join(re.findall(r"```console\n(.*?)```", read_page("tutorial.md"), re.DOTALL))
    steps = [step.split("\n", 1) for step in transcript.split("$ gramfit ")[1:]]
    assert len(steps) == 3
    for command, expected_output in steps:
        completed = run_cli(*shlex.split(command))
        assert completed.code == 0, completed.err
        pattern = ""
        certificate_lines = []
        for line in expected_output.splitlines():
            if line == "...":
                pattern += r"(?:.*\n)+"
            elif line.startswith("Certificate"):
                certificate_lines.append(line)
                pattern += r"(Certificate.*)\n"
            else:
                pattern += re.escape(line) + r"\n"
        match = re.fullmatch(pattern, completed.out)
        assert match, completed.out
        for actual_line, expected_line in zip(match.groups(), certificate_lines, strict=True):
            assert_certificate_matches(actual_line, expected_line)
