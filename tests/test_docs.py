"""The manual's links lead somewhere, and its commands and snippets are well formed."""

import ast
import re
import shlex
from functools import cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

from mmunified.cli.parser import build_parser
from mmunified.workflows.zoo import list_models

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("configs/*/README.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


@cache
def tokens(page):
    blocks = MarkdownIt().enable("table").parse(page.read_text("utf-8"))
    return [token for block in blocks for token in (block, *(block.children or ()))]


def anchors(page):
    """As GitHub makes them."""
    found = tokens(page)
    titles = [found[at + 1].content for at, one in enumerate(found) if one.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def blocks(page, *languages):
    return [one.content for one in tokens(page) if one.type == "fence" and one.info in languages]


def shell_lines(page):
    lines = "".join(blocks(page, "bash", "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True) for line in lines]


@each_page
def test_links_resolve(page):
    for token in tokens(page):
        link = urlsplit(str(token.attrs.get("href") or token.attrs.get("src") or ""))
        if not link.scheme:
            target = page.parent / unquote(link.path) if link.path else page
            assert target.exists(), link.geturl()
            assert not link.fragment or link.fragment in anchors(target), link.geturl()


@each_page
def test_commands_parse_and_name_real_models_and_files(page):
    names = {model["name"] for model in list_models()["models"]}
    spans = [one.content.split() for one in tokens(page) if one.type == "code_inline"]
    # In a sentence, only a command with both its operand and its options is meant to be whole.
    whole = [words for words in spans if words[:1] == ["mmunified"] and "--data" in words]
    for words in shell_lines(page) + whole:
        for word in words:
            assert not word.startswith(("configs/", "tools/")) or (ROOT / word).exists(), word
        if "mmunified" in words[:-1] and words[0] not in ("pip", "git", "cd"):
            asked = build_parser().parse_args(words[words.index("mmunified") + 1 :])
            model = getattr(asked, "model", "MODEL")
            assert model in names or model.isupper() or model.endswith(".py"), model


@each_page
def test_python_snippets_parse_and_inherit_real_configs(page):
    for snippet in blocks(page, "python"):
        ast.parse(snippet)
        for name in re.findall(r'"mmunified::(.+?)"', snippet):
            assert (ROOT / "configs" / name).is_file(), name
