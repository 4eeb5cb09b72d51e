"""The site's configuration and hooks, on a repository of a few files. `make docs` builds the real one."""

import json
import shutil
from pathlib import Path

import pytest
from mkdocs.commands.build import build
from mkdocs.config import load_config
from mkdocs.exceptions import Abort

ROOT = Path(__file__).parents[2]
CELLS = [{"cell_type": "markdown", "source": ["# Tour"]}, {"cell_type": "code", "source": ["first\n", "second"]}]
FILES = {
    "CHANGELOG.md": "# Changelog\n\n## Old & new\n\n[Back](docs/details/data.md#rules)",
    "launch/nodes.sh": "torchrun",
    "recipes/prime.py": "rewards[0](sample)",
    "docs/details/data.md": "# Data: details\n\n## Rules",
    "docs/search.md": "# Search over steps",
    "docs/tour.ipynb": json.dumps({"cells": CELLS}),
}


def built(folder, index, **more):
    for name, text in (FILES | {"docs/index.md": index} | {f"docs/{it}.md": more[it] for it in more}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    for name in ("mkdocs.yml", "docs/site_hooks.py"):
        shutil.copy(ROOT / name, folder / name)
    nav = ["index.md", "tour.md", "search.md", {"Details": "details/"}, {"Files": "repository/"}]
    build(load_config(str(folder / "mkdocs.yml"), nav=nav))
    site = folder / "build/site"
    return {file.relative_to(site).as_posix(): file.read_text() for file in site.rglob("*.html")}


def test_links_that_work_in_the_repository_work_on_the_site(tmp_path):
    links = "[a](../CHANGELOG.md#old--new) [b](../recipes/prime.py) [c](../launch) [d](tour.ipynb) `[e](../launch)`"
    pages = built(tmp_path, links + "\n\n| Flag |\n|---|\n| `N\\|epoch` |")
    for target in ("repository/CHANGELOG.html#old--new", "repository/recipes/prime.py.html", "repository/launch.html"):
        assert f'<a href="{target}">' in pages["index.html"]
    assert '<a href="tour.html">d</a> <code>[e](../launch)</code>' in pages["index.html"]
    assert "<code>N|epoch</code>" in pages["index.html"]
    assert 'href="../details/data.html#rules"' in pages["repository/CHANGELOG.html"]
    assert "torchrun" in pages["repository/launch/nodes.sh.html"]
    assert "second" in pages["tour.html"] and (tmp_path / "build/site/tour.ipynb").exists()


def test_the_guide_to_search_does_not_replace_the_page_of_search_results(tmp_path):
    pages = built(tmp_path, "[a](search.md)")
    assert "mkdocs-search-results" in pages["search.html"]
    assert '<a href="search-guide.html">a</a>' in pages["index.html"] and "search-guide.html" in pages


@pytest.mark.parametrize(
    ("index", "more", "warning"),
    [
        ("[a](../recipes/gone.py)", {}, "gone.py"),
        ("[a](../CHANGELOG.md#gone)", {}, "#gone"),
        ("![a](https://example.invalid/a.png)", {}, "other hosts"),
        ("# Home", {"unlisted": "# Unlisted"}, "unlisted.md"),
    ],
)
def test_a_faulty_page_fails_the_build(tmp_path, caplog, index, more, warning):
    with pytest.raises(Abort):
        built(tmp_path, index, **more)
    assert warning in caplog.text
