"""The manual agrees with the code, and its links lead somewhere."""

import re

import pytest

from helpers import ROOT
from normlab.report import kind_table


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.+)", page.read_text())
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize(
    "page", sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]), ids=lambda page: page.name
)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / file if file else page
        assert linked.exists() and (not anchor or anchor in anchors(linked)), f"{file}#{anchor}"


def test_the_table_of_kinds_is_the_codes():
    assert kind_table.markdown() in (ROOT / "docs" / "checking.md").read_text()
