import re

import config_page
import pytest
from alone import code_in
from processes import ROOT

from tfdist.cli import parsers
from tfdist.config.loading import load_config

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_config_page_is_what_the_schema_says():
    assert config_page.PAGE.read_text() == config_page.render(), "run python tests/support/config_page.py"


@pytest.mark.parametrize(
    ("page", "text"), [("config", "every_episodes: 100"), ("live-agent", "algorithm: dqn"), ("clusters", "ps: [alpha")]
)
def test_the_configs_in_the_docs_load(page, text, tmp_path):
    (tmp_path / "run.yaml").write_text(code_in(f"docs/{page}.md", text))
    assert load_config(tmp_path / "run.yaml").directory


def test_the_docs_name_every_command_and_flag():
    text = "".join(page.read_text() for page in PAGES)
    for name, parser in parsers()[1].items():
        assert f"| `{name} " in text
        assert [flag for flag in re.findall(r"--[\w-]+", parser.format_usage()) if flag not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, heading in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if heading:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert heading in [re.sub(r"[^\w -]", "", text).lower().replace(" ", "-") for text in headings]
