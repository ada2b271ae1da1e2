"""The manual's links, paths and commands are true, and its generated reference is complete.

tests/compatibility/test_documented_examples.py runs the tutorials and the Python examples.
"""

import dataclasses
import importlib
import pkgutil
import re
import types

import pytest

import bertjax
from bertjax.cli.commands import parse_command, reference
from bertjax.cli.main import main
from bertjax.inference import model
from scripts import manual_site
from tests.compatibility.test_documented_examples import SHORT_EXAMPLES, TUTORIALS
from tests.manual import PAGES, ROOT, blocks_in, commands, current

TOUR = ROOT / "docs" / "tour.md"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def sections(page):
    """The text under each second-level heading."""
    _, *parts = re.split(r"^## (.*)\n", page, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def first_column(text):
    return set(re.findall(r"^\| `(.*?)` \|", text, re.MULTILINE))


@each_page
def test_links_lead_somewhere_on_github(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / (path or page.name)
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()


@each_page
def test_the_source_files_that_a_page_names_exist(page):
    text = page.read_text()
    added = {block.title for block in blocks_in(text) if block.language == "python"}
    folders = "|".join(["bertjax", "benchmarks", "scripts", "tests", "launch", "configs"])
    paths = re.findall(rf"(?<![\w/.-])(?:{folders})/[\w/-]+\.(?:py|sh|toml)\b", text)
    paths += [f"bertjax/{x}" for x in re.findall(rf"`(?!{folders})(\w+/[\w/]+\.py)`", text)]
    assert not [path for path in set(paths) - added if not (ROOT / path).exists()]


@each_page
def test_commands_are_valid_as_they_are_shown(page):
    text = page.read_text()
    if "```diff" not in text:  # The page on extending uses what it adds.
        for words in (words for block in blocks_in(text) for words in commands(block)):
            if not any(word.startswith(("--help", "--completion")) for word in words):
                parse_command(words)
    flags = {each.name: {flag.name for flag in each.flags} for each in reference()}
    for command, rest in re.findall(r"`bertjax ([a-z][a-z-]+) ([^`\n]*)", text):
        shown = set(re.findall(r"(?<!\S)--[\w.-]+", rest))
        assert not shown - flags[command] - {"--help", "--help-all", "--json"}


def test_the_tour_names_what_its_files_define():
    rows = re.findall(r"^\| \[(.*?)\.py\].*? \| (.*?) \|", TOUR.read_text(), re.MULTILINE)
    assert len(rows) > 20
    for path, names in rows:
        module = "bertjax." + path.removesuffix("/__init__").replace("/", ".")
        for name in re.findall("`(.*?)`", names):
            found = pkgutil.resolve_name(f"{module}:{name}")
            assert not callable(found) or found.__module__ == module


def test_the_readme_s_tree_has_every_package():
    [tree] = [block.code for block in current("README.md") if block.language == "text"]
    shown = set(re.findall(r"(?:(?<=── )|(?<=/  )|(?<=\.py  ))(\w+)/", tree))
    assert shown == {path.parent.name for path in ROOT.glob("bertjax/*/__init__.py")}


def test_every_page_with_python_is_run():
    # Each of these has a test of its own.
    elsewhere = {"branching.md", "checking.md", "comparing.md", "extending.md"}
    elsewhere |= {"from-python.md", "optimizers.md", "own-search.md", "search.md", "serving.md"}
    elsewhere |= {"own-completions.md"}
    pages = {page.name for page in PAGES if "```python" in page.read_text()}
    assert pages <= {*TUTORIALS, *SHORT_EXAMPLES, *elsewhere}


def test_the_reference_has_every_command_and_flag(capsys):
    listed = sections(manual_site.commands_page())
    assert main(["--help"]) == 0
    assert set(re.findall(r"^  ([a-z][a-z-]+)  ", capsys.readouterr().out, re.MULTILINE)) == {
        *listed
    }

    def flags(config, prefix="--"):
        for name, value in vars(config).items():
            if dataclasses.is_dataclass(value):
                yield from flags(value, f"{prefix}{name}.")
            elif not name.startswith("_"):
                yield f"{prefix}{name}".replace("_", "-")

    for command, text in listed.items():
        config = parse_command(next(commands(blocks_in(text)[0])))
        assert first_column(text) - {"--config", "--json"} == set(flags(config)), command


def test_the_reference_has_every_config_field():
    listed = sections(manual_site.settings_page())
    waiting = [getattr(bertjax.config, name) for name in bertjax.config.__all__]
    for kind in filter(dataclasses.is_dataclass, waiting):
        fields = dataclasses.fields(kind)
        assert first_column(listed[kind.__name__]) == {field.name for field in fields}
        waiting += [type(field.default) for field in fields]


def test_the_reference_has_every_public_name():
    page = manual_site.python_page()
    names = [f"Model.{name}" for name in vars(model.Model) if not name.startswith("_")]
    for name in set(bertjax.__all__) - {"config"}:
        if isinstance(getattr(bertjax, name), types.ModuleType):
            module = importlib.import_module(f"bertjax.{name}")
            names += [f"bertjax.{name}.{inner}" for inner in module.__all__]
        else:
            names.append(f"bertjax.{name}")
    assert not [name for name in names if f"`{name}`\n" not in page]
    assert "top_k: int = 5" in page, "signatures are there"
