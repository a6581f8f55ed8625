import pkgutil
import re
import shlex

import config_page
import pytest
from in_process import code_in
from processes import ROOT

from tfdist.cli import parsers
from tfdist.config.loading import load_config
from tfdist.live.agent.agent import OPTION_NAMES

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_config_page_is_what_the_schema_says():
    assert config_page.PAGE.read_text() == config_page.render(), "run python tests/support/config_page.py"


def blocks(language):
    return [block for page in PAGES for block in re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.S)]


@pytest.mark.parametrize("block", blocks("yaml"), ids=lambda block: block.split()[0])
def test_the_configs_in_the_docs_load(block, tmp_path):
    (tmp_path / "run.yaml").write_text(block)
    assert load_config(tmp_path / "run.yaml", env_is_optional=True).model_fields_set


def test_the_commands_in_the_docs_parse():
    lines = re.findall(r"^(?:\.venv/bin/)?tfdist ([^|#\n]*)", "".join(blocks("sh")), re.M)
    assert len(lines) > 8
    for command, *words in map(shlex.split, lines):
        settings = getattr(parsers()[1][command].parse_intermixed_args(words), "settings", [])
        load_config(
            None, [word for word in settings if word.partition("=")[0] not in OPTION_NAMES], env_is_optional=True
        )


def test_each_block_of_python_in_the_docs_is_run_by_some_test():
    tests = "".join(path.read_text() for path in ROOT.glob("tests/*/*.py"))
    run = [code_in(page, text) for page, text in re.findall(r'code_in\("([^"]+)", "([^"]+)"\)', tests)]
    assert [block for block in blocks("python") if block not in run] == []


def test_the_docs_name_every_word_of_the_command_line():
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


def test_the_architecture_page_names_code_that_exists():
    named = re.findall(r"`([\w/]+)\.py`, `([\w.]+)(?<!\.py)`(?= \|)", (ROOT / "docs/architecture.md").read_text())
    assert len(named) >= 20
    for module, name in named:
        assert pkgutil.resolve_name(f"tfdist.{module.replace('/', '.')}:{name}")
