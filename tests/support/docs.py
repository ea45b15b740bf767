"""Reads the examples out of the manual, so that tests can run them."""

import re

from tests.support.programs import ROOT


def examples(page, language="python"):
    """The fenced blocks of one language in a page, such as "docs/store.md", in order."""
    return re.findall(rf"^```{language}\n(.*?)^```$", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE)
