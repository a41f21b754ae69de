"""The manual's references and links. Its examples run in test_examples.py."""

import re

import pytest

from tests.manual import PAGES, REFERENCES, ROOT, commands
from tilebank.api import Store


@pytest.mark.parametrize("name", REFERENCES)
def test_the_reference_is_current(name):
    assert (ROOT / "docs" / name).read_text() == REFERENCES[name](), "run `python -m tests.manual`"


def test_every_method_of_a_store_is_in_the_python_reference():
    listed = re.findall(r"^### \[?Store\.(\w+)", (ROOT / "docs" / "python.md").read_text(), re.MULTILINE)
    assert {name for name in vars(Store) if not name.startswith("_")} == {*listed, "version"}


def test_the_command_reference_has_every_option_of_each_help(cli):
    sections = dict(each.split("\n", 1) for each in (ROOT / "docs" / "cli.md").read_text().split("\n## "))
    for name in commands():
        own, _, shared = sections[name].partition("Shared options:")
        rows = re.findall(r"^(-.*)", sections["Shared options"], re.MULTILINE)
        shown = own + " ".join(row for row in rows if row.split()[0].rstrip(",") in shared.split())
        assert flags_in(cli(name, "--help").stdout) - {"--help"} <= flags_in(shown), name


def flags_in(text):
    return set(re.findall(r"--[a-z-]+", text))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists(), target
        headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_the_readme_leads_to_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"]({page.relative_to(ROOT)}" not in readme] == []


def test_the_architecture_names_files_and_tables_that_exist():
    text = (ROOT / "docs" / "architecture.md").read_text()
    for name, path in re.findall(r"(?:`([A-Z_]+)` in )?`([\w/]+(?:/|\.py|\.toml))`", text):
        found = [base / path for base in (ROOT, ROOT / "tilebank") if (base / path).exists()]
        assert found, path
        assert not name or re.search(rf"^{name}\b", found[0].read_text(), re.MULTILINE), name
