"""The manual's links lead somewhere, and its commands, options and source files exist."""

import re

import typer

from ascend_store.cli.main import app
from tests.release.installs import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
CODE = re.compile(r"```.*?```", re.DOTALL)


def anchors(page):
    titles = re.findall(r"^#+ (.*)", CODE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_every_link_leads_to_a_file_and_its_heading():
    broken = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)]+)\)", CODE.sub("", page.read_text())):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert not broken


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text()
    paths = {str(page.relative_to(ROOT)) for page in PAGES} - {"README.md"}
    assert not [path for path in paths if f"({path})" not in readme]


def test_every_source_path_in_the_pages_for_contributors_exists():
    pages = [ROOT / "CONTRIBUTING.md", ROOT / "docs/internals/architecture.md"]
    paths = [
        path for page in pages for path in re.findall(r"`([\w/]+/|[\w/]+\.py)`", page.read_text())
    ]
    assert len(paths) > 50
    folders = (ROOT, ROOT / "ascend_store")
    assert not [path for path in paths if not any((folder / path).exists() for folder in folders)]


def test_every_command_and_option_exists():
    lines = [
        line
        for page in PAGES
        for line in re.findall(
            r"(?:^|[`(]|-- )ascend-store ([a-z][^`|#&\n]*)",
            page.read_text().replace("\\\n", ""),
            re.MULTILINE,
        )
    ]
    assert len(lines) > 40
    for line in lines:
        command, words = typer.main.get_command(app), line.split()
        while words and hasattr(command, "commands"):
            assert words[0] in command.commands, line
            command = command.commands[words.pop(0)]
        options = {option for parameter in command.params for option in parameter.opts}
        assert {word for word in words if word.startswith("--")} <= options | {"--help"}, line
