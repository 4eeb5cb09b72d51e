"""MkDocs hooks, which let the same Markdown files work in the repository and on the site.

The site holds only `docs/`, so every other file that a page links to gets a page under `repository/`. The notebook gets
one too. Any warning fails the build.
"""

import json
import logging
import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

log = logging.getLogger("mkdocs.hooks")

CODE_OR_LINK = re.compile(r"(`+).+?(?<!`)\1(?!`)|\]\((?![a-z]+:)(?P<path>[^)#\s]+)(?P<anchor>#[^)\s]*)?\)", re.DOTALL)
LOADS_FROM_A_HOST = re.compile(r"""<(?!a\b)\w+\b[^<>]*\b(?:src|href)=["']((?:https?:)?//[^"']+)""")
LANGUAGES = {".py": "python", ".yaml": "yaml", ".yml": "yaml", ".toml": "toml", ".sh": "sh", ".sbatch": "sh"}


def notebook_page(path):
    cells = [(cell["cell_type"], "".join(cell["source"])) for cell in json.loads(path.read_text("utf-8"))["cells"]]
    blocks = [f"```python\n{text}\n```" if kind == "code" else text for kind, text in cells]
    blocks.insert(1, f'This page shows a Jupyter notebook. <a href="{path.name}" download>Download it</a> to run it.')
    return "\n\n".join(blocks)


def repository_page(path, name):
    if path.suffix == ".md":
        return path.read_text("utf-8")
    if path.is_dir():
        files = sorted(it.name for it in path.iterdir() if not it.name.startswith((".", "__pycache__")))
        return f"# {name}/\n\n" + "\n".join(f"- [`{it}`]({it})" for it in files)
    code = f"````{LANGUAGES.get(path.suffix, 'text')}\n{path.read_text('utf-8')}\n````"
    return f"# `{name}`\n\n{code}"


class Site:
    def __init__(self, files, config):
        self.files = files
        self.config = config
        self.docs = Path(config.docs_dir).resolve()

    def add(self, uri, markdown, folder):
        """`folder` is where the page's links start from in the repository."""
        file = File.generated(self.config, uri, content="")
        self.files.append(file)  # before its links are followed, as they may lead back
        file.content_string = self.relinked(markdown, uri, folder)

    def relinked(self, markdown, uri, folder):
        def relink(match):
            target = match["path"] and self.uri_of((folder / match["path"]).resolve())
            if not target:  # code, or a broken link, which MkDocs reports
                return match[0]
            return f"]({posixpath.relpath(target, posixpath.dirname(uri) or '.')}{match['anchor'] or ''})"

        return CODE_OR_LINK.sub(relink, markdown)

    def uri_of(self, path):
        """Where a file or a folder of the repository is on the site. Its page is added if there is none yet."""
        if not path.exists() or not path.is_relative_to(self.docs.parent):
            return None
        if path.is_relative_to(self.docs):
            file = self.files.get_file_from_path(re.sub(r"\.ipynb$", ".md", path.relative_to(self.docs).as_posix()))
            if file and not file.inclusion.is_excluded():
                return file.src_uri
        if (path / "README.md").exists():
            path /= "README.md"
        name = path.relative_to(self.docs.parent).as_posix()
        uri = f"repository/{name.removesuffix('.md')}.md"
        if not self.files.get_file_from_path(uri):
            self.add(uri, repository_page(path, name), path if path.is_dir() else path.parent)
        return uri


def with_folders_listed(nav, files):
    if isinstance(nav, list):
        return [with_folders_listed(entry, files) for entry in nav]
    if isinstance(nav, dict):
        return {title: with_folders_listed(entry, files) for title, entry in nav.items()}
    if nav.endswith("/"):
        pages = [file for file in files.documentation_pages() if file.src_uri.startswith(nav)]
        return [file.src_uri for file in sorted(pages, key=lambda file: file.content_string.lower())]  # by title
    return nav


def on_files(files, config):
    if guide := files.get_file_from_path("search.md"):
        guide.dest_uri = "search-guide.html"  # search.html is the theme's page of results
    site = Site(files, config)
    pages = files.documentation_pages()
    for path in site.docs.glob("*.ipynb"):
        site.add(f"{path.stem}.md", notebook_page(path), site.docs)
    for page in pages:
        page.content_string = site.relinked(page.content_string, page.src_uri, (site.docs / page.src_uri).parent)
    config.nav = with_folders_listed(config.nav, files)
    return files


def on_page_markdown(markdown, **_):
    """In a table, GitHub's Markdown needs a bar in code to be escaped, and Python-Markdown would show the backslash."""

    def unescaped(row):
        return re.sub(r"`[^`]+`", lambda code: code[0].replace(r"\|", "|"), row[0])

    return re.sub(r"^\|.*", unescaped, markdown, flags=re.MULTILINE)


def on_post_page(html, page, **_):
    for address in LOADS_FROM_A_HOST.findall(html):
        log.warning(f"{page.file.src_uri} loads {address}, and the site must load nothing from other hosts.")
