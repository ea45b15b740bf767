import re

import pytest

from tests.support.docs import examples
from tests.support.programs import ROOT
from tests.support.ranks import launched, run_ranks

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_readmes_switch_gives_a_shoal_group():
    (code,) = examples("README.md")

    def main(rank):
        names = {}
        exec(code, names)
        names["dist"].barrier()
        return names["dist"].get_backend(), names["rpc"].__name__, names["checkpoint"].__name__

    results = run_ranks(2, main, env=launched(2))
    assert results == [("shoal", "shoal.rpc", "shoal.checkpoint")] * 2


def test_the_readmes_error_is_one_that_the_errors_page_proves():
    assert examples("README.md", "text")[0] in examples("docs/errors.md", "text")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_every_setting_is_on_the_settings_page():
    read = set(re.findall(r'"(SHOAL_(?!RUN_)\w+)"', (ROOT / "src/shoal/_settings.py").read_text()))
    assert read == set(re.findall(r"^\| `(SHOAL_\w+)`", (ROOT / "docs/settings.md").read_text(), re.MULTILINE))
