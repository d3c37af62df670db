"""Every call and command in the pages is one that calib has, whether or not it can run here."""

import ast
import inspect
import re
from functools import reduce

import click
import pytest

import calib
from calib.cli import main
from tests.docs import exemptions
from tests.docs.pages import PAGES, blocks, spans


def find(dotted):
    return reduce(getattr, dotted.split(".")[1:], calib)


def check_calls(block):
    for node in ast.walk(ast.parse(block.source, block.page)):
        if isinstance(node, ast.Call) and re.fullmatch(r"calib(\.\w+)+", ast.unparse(node.func)):
            keywords = {keyword.arg: None for keyword in node.keywords if keyword.arg}
            inspect.signature(find(ast.unparse(node.func))).bind(*node.args, **keywords)


def check_command(words):
    command, arguments = main, words[1:]
    while isinstance(command, click.Group):
        command = command.commands[arguments.pop(0)]
    command.make_context("calib", arguments).close()


@pytest.mark.parametrize("page", PAGES)
def test_blocks_are_well_formed(page):
    for block in blocks(page):
        if block.language == "python":
            check_calls(block)
        elif block.language == "sh":
            for words in block.commands():
                if words[0] == "calib":
                    check_command(words)
                else:
                    assert exemptions.is_exempt(words), f"{words}: say why this is not run"
        else:
            assert block.file_name or block.language in exemptions.LANGUAGES, block


@pytest.mark.parametrize("page", PAGES)
def test_functions_in_prose_exist(page):
    for span in spans(page, "code_inline"):
        if called := re.match(r"(calib(\.\w+)+)\(", span.content):
            assert callable(find(called[1]))


def test_no_exemption_is_stale():
    shell = [block for page in PAGES for block in blocks(page) if block.language == "sh"]
    lines = [" ".join(words) for block in shell for words in block.commands()]
    assert not [start for start in exemptions.COMMANDS if not any(start in each for each in lines)]
    assert set(exemptions.PAGES) <= set(PAGES)
