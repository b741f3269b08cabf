"""The manual's links resolve, its command lines are real, and its examples run.

A block fenced as `sh test` or `python test` is run without a GPU, and must exit with 0, or with N if it also says
`exit=N`. A block fenced as `text output` must be part of what the block before it printed; line breaks may differ, and
`...` stands for any text. A block that says `file=NAME` is saved under that name. The blocks of one page share a
temporary folder, which starts with a copy of examples/.
"""

import doctest
import functools
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

import click
import pytest
from markdown_it import MarkdownIt

from gpuconform.cli.main import main

ROOT = Path(__file__).parents[2]
COMMANDS_PAGE = ROOT / "docs/reference/commands.md"
OPTION = re.compile(r"(?<![\w=-])--?[a-z][a-z-]*")
INTERPRETERS = {"sh": ["bash", "-e", "-o", "pipefail", "-c"], "python": ["python", "-c"]}


def project_files(*suffixes):
    """Released files under golden/ are left out, because they must stay as they were written."""
    folders = (".ci", ".github", "baselines", "dev", "docs", "examples", "fixtures", "src", "tests")
    paths = [*ROOT.iterdir(), *(path for folder in folders for path in (ROOT / folder).rglob("*"))]
    return sorted(path for path in paths if path.suffix in suffixes and path.is_file() and "golden" not in path.parts)


@functools.cache
def blocks(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def inlines(tokens, *kinds):
    return [child for token in tokens for child in token.children or () if child.type in kinds]


def sections(page):
    """Returns each heading's text, with the tokens between it and the next heading."""
    tokens = blocks(page)
    starts = [index for index, token in enumerate(tokens) if token.type == "heading_open"]
    return [
        ("".join(child.content for child in tokens[start + 1].children), tokens[start + 3 : end])
        for start, end in zip(starts, [*starts[1:], None], strict=True)
    ]


def resolves(folder, link):
    """Anchors are spelled as GitHub spells them."""
    path, _, anchor = unquote(link).partition("#")
    target = folder / path
    if not (anchor and target.is_file()):
        return target.exists() and not anchor
    return anchor in {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading, _ in sections(target)}


def command_lines(page):
    """Returns the words after `gpuconform` in each of the page's code spans and lines of shell."""
    lines = [span.content for span in inlines(blocks(page), "code_inline")]
    for block in blocks(page):
        if block.type == "fence" and block.info.split()[:1] in ([], ["sh"]):
            lines += block.content.replace("\\\n", " ").splitlines()
    calls = (re.match(r"(?:\w+=\S+ )*(?:python3? -m )?gpuconform (.*)", line) for line in lines)
    return [shlex.split(call[1], comments=True) for call in calls if call]


def all_commands(command=main, name="gpuconform"):
    yield name, command
    for word, child in getattr(command, "commands", {}).items():
        yield from all_commands(child, f"{name} {word}")


def options_of(command):
    return {name for option in command.params if isinstance(option, click.Option) for name in option.opts}


def unknown_words(words, run_options):
    command = main
    while isinstance(command, click.Group) and words and not words[0].startswith("-"):
        if words[0] not in command.commands:
            return [words[0]]
        command, words = command.commands[words[0]], words[1:]
    known, unknown = run_options if command is main.commands["run"] else options_of(command) | {"--help"}, []
    for word in words:
        if word == "--":
            known = run_options
        elif (option := OPTION.match(word.lstrip("["))) and option[0] not in known:
            unknown.append(option[0])
    return unknown


@pytest.fixture(scope="module")
def pytest_help():
    """`gpuconform run` passes its options to pytest, so only pytest knows them."""
    return subprocess.run([sys.executable, "-m", "pytest", "--help"], cwd=ROOT, capture_output=True, text=True).stdout


def each_page(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


PAGES = project_files(".md")


@each_page(PAGES)
def test_relative_links_and_anchors_resolve(page):
    links = [token.attrGet("href") or token.attrGet("src") for token in inlines(blocks(page), "link_open", "image")]
    relative = [page.name + link if link.startswith("#") else link for link in links if not urlsplit(link).scheme]
    assert [link for link in relative if not resolves(page.parent, link)] == []


def test_the_readme_links_to_every_page():
    links = {token.attrGet("href").partition("#")[0] for token in inlines(blocks(ROOT / "README.md"), "link_open")}
    assert {str(page.relative_to(ROOT)) for page in (ROOT / "docs").rglob("*.md")} - links == set()


def test_pages_that_the_code_mentions_exist():
    sources = project_files(".py", ".cu", ".cuh", ".h", ".cpp", ".wgsl", ".html", ".toml", ".ini", ".yml", "")
    mention = re.compile(r"(?<![\w/.-])docs/[\w/-]+\.\w+(?:#[\w-]+)?")
    mentions = {(str(path), link) for path in sources for link in mention.findall(path.read_text(errors="replace"))}
    assert mentions
    assert sorted((path, link) for path, link in mentions if not resolves(ROOT, link)) == []


def test_command_lines_name_real_commands_and_options(pytest_help):
    run_options = set(OPTION.findall(pytest_help))
    # The changelog may name what has been removed.
    lines = [(page.name, words) for page in PAGES if page.name != "CHANGELOG.md" for words in command_lines(page)]
    assert lines
    assert [(page, words, unknown) for page, words in lines if (unknown := unknown_words(words, run_options))] == []


def test_a_misspelled_command_option_or_link_is_noticed():
    assert unknown_words(["baseline", "refrehs"], set()) == ["refrehs"]
    assert unknown_words(["compare", "a", "b", "--all", "--al"], set()) == ["--al"]
    assert unknown_words(["fleet", "run", "--out=a", "--", "--level=smoke", "--nodes=a"], {"--level"}) == ["--nodes"]
    assert not resolves(ROOT, "README.md#no-such-heading")
    assert not resolves(ROOT, "no-such-page.md")


def test_every_command_and_option_is_documented(pytest_help):
    """A command's options may be in its own section of the page, or in that of its group."""
    spans = {
        heading: " ".join(span.content for span in inlines(tokens, "code_inline"))
        for heading, tokens in sections(COMMANDS_PAGE)
    }
    suite_options = set(re.findall(r"^  (--[a-z-]+)", pytest_help.split("\ngpuconform:\n")[1].split("\n\n")[0], re.M))
    assert "--level" in suite_options
    missing = []
    for name, command in all_commands():
        if not isinstance(command, click.Group):
            group, _, word = name.rpartition(" ")
            text = f"{spans.get(group, '')} {spans.get(name, '')}"
            if name not in spans and word not in text.split():
                missing.append(name)
            options = suite_options if name == "gpuconform run" else options_of(command)
            missing += [f"{name} {option}" for option in options - set(OPTION.findall(text))]
    assert missing == []


@each_page([page for page in PAGES if any("test" in block.info.split() for block in blocks(page))])
def test_examples_run(page, tmp_path, forking_commands):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    path = f"{forking_commands}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}
    printed = ""
    for block in (block for block in blocks(page) if block.type == "fence" and block.info):
        language, *words = block.info.split()
        marks = dict(word.partition("=")[::2] for word in words)
        assert marks.keys() <= {"test", "exit", "file", "output"}, block.info
        if "file" in marks:
            (tmp_path / marks["file"]).write_text(block.content, encoding="utf-8")
        if "test" in marks:
            command = [*INTERPRETERS[language], block.content]
            done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=600)
            printed = done.stdout + done.stderr
            assert done.returncode == int(marks.get("exit", 0)), f"{block.content}\n{printed}"
        if "output" in marks:
            flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
            assert doctest.OutputChecker().check_output(f"...{block.content.strip()}...", printed, flags), printed
