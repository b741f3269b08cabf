"""The files that the manual shows, so that a test runs the very text that a user copies."""

from pathlib import Path

from markdown_it import MarkdownIt

DOCS = Path(__file__).parents[3] / "docs"


def shown_file(page, name):
    blocks = MarkdownIt().parse((DOCS / page).read_text(encoding="utf-8"))
    (content,) = (block.content for block in blocks if f"file={name}" in block.info.split())
    return content
