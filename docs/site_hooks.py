"""MkDocs hooks that let one link work both in the repository and on the site.

Pages link to files by their relative paths in the repository. MkDocs knows only the files in docs/, so these
hooks add the top-level Markdown files, and a page for each source file or folder that is linked. A link to a
path that does not exist is left as it is, and MkDocs reports it.
"""

import os
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

DOCS = Path(__file__).resolve().parent
ROOT = DOCS.parent
LINK_TARGET = re.compile(r"(?<=\]\()[^)#:\s]+(?=[)#])")  # a relative path, without its anchor


def site_path(path: Path) -> Path:
    """Where a file or folder of the repository would lie if it were a page in docs/."""
    if path.is_relative_to(DOCS) and path.is_file() and path.suffix != ".py":
        return path
    if path.parent == ROOT and path.suffix == ".md":
        return DOCS / ("index.md" if path.name == "README.md" else path.name)
    return DOCS / "source" / f"{path.relative_to(ROOT)}.md"


def source_page(path: Path) -> str:
    """Markdown that shows a source file, or lists the files in a folder."""
    head = f"# `{path.relative_to(ROOT)}`\n\n"
    if path.is_file():
        return f"{head}`````{path.suffix.lstrip('.')}\n{path.read_text()}`````\n"
    files = sorted(each for each in path.iterdir() if each.suffix in (".py", ".yaml"))
    return head + "".join(f"- [`{each.name}`]({path.name}/{each.name})\n" for each in files)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Adds the pages from outside docs/, and points every link at the site's copy of its target."""
    pages = [*ROOT.glob("*.md"), *DOCS.rglob("*.md")]
    for path in pages:  # the list grows as links to source are found

        def relink(match: re.Match[str], page: Path = path) -> str:
            target = Path(os.path.normpath(page.parent / match[0]))
            if not target.exists():
                return match[0]
            if site_path(target) != target and target not in pages:
                pages.append(target)
            return os.path.relpath(site_path(target), site_path(page).parent)

        text = path.read_text() if path.suffix == ".md" else source_page(path)
        if path.suffix == ".md" or path.is_dir():
            text = LINK_TARGET.sub(relink, text)
        name = site_path(path).relative_to(DOCS).as_posix()
        if old := files.get_file_from_path(name):
            files.remove(old)
        files.append(File.generated(config, name, content=text))
    return files
