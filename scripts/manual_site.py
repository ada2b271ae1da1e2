"""The MkDocs hook that adds to the site what docs/ does not hold.

That is the README, the changelog, a reference generated from the code, and a page for each source
file that the manual links to. The pages in docs/ are written for GitHub, and adapted here.
"""

import dataclasses
import html
import inspect
import posixpath
import re
import types
import typing
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

import bertjax
from bertjax.cli.commands import reference
from bertjax.config.fields import field_texts

ROOT = Path(__file__).parents[1]
_OUTSIDE_DOCS = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
_CODE_OR_LINK = re.compile(r"```.*?```|`[^`\n]*`|\]\((?!http|#)([^)#]+)", re.DOTALL)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Replaces each page with its adapted text, and adds the generated pages."""
    pages = {"commands.md": commands_page(), "settings.md": settings_page()}
    pages["python.md"] = python_page()
    written = [f"docs/{file.src_uri}" for file in files.documentation_pages()]
    waiting = [*written, *_OUTSIDE_DOCS]
    for path in waiting:  # The list grows as links lead to further files.
        if _page_of(path) not in pages:
            pages[_page_of(path)] = _adapted(path, waiting)
    for name, text in pages.items():
        if name in files.src_uris:
            files.src_uris[name].content_string = text
        else:
            files.append(File.generated(config, name, content=text))
    return files


def _page_of(path: str) -> str:
    """The address in the site of a path in the repository."""
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return _OUTSIDE_DOCS.get(path) or f"source/{path.replace('/', '-').lstrip('.')}.md"


def _adapted(path: str, linked: list[str]) -> str:
    """A file or folder as a page of the site. Its links' targets outside docs/ join `linked`."""
    if (ROOT / path).is_dir():
        names = sorted(each.name for each in (ROOT / path).glob("[!_.]*"))
        text = f"# {path}/\n\n" + "".join(f"- [{name}]({name})\n" for name in names)
        folder = path
    elif path.endswith(".md"):
        text, folder = (ROOT / path).read_text(), posixpath.dirname(path)
    else:
        code = (ROOT / path).read_text()
        header = f"---\nsearch:\n  exclude: true\n---\n# `{path}`\n\n"
        return f"{header}````{Path(path).suffix[1:]}\n{code}\n````\n"

    def adapt(found: re.Match[str]) -> str:
        if not found[1]:
            # In a table, only GitHub needs a bar in inline code to be escaped.
            return found[0] if found[0].startswith("```") else found[0].replace(r"\|", "|")
        target = posixpath.normpath(posixpath.join(folder, found[1]))
        if not target.startswith("docs/") and (ROOT / target).exists():
            linked.append(target)
        return "](" + posixpath.relpath(_page_of(target), posixpath.dirname(_page_of(path)) or ".")

    return _CODE_OR_LINK.sub(adapt, text)


def commands_page() -> str:
    """Every command, with its example and its flags."""
    parts = [
        "# Commands and flags",
        "`bertjax COMMAND --help-all` prints the same flags. With `--json`, a command prints each "
        "result as a JSON object. A preset changes the defaults of `pretrain` and `plan`.",
    ]
    for command in reference():
        rows = (
            [_code(flag.name), _code(flag.type), _code(flag.default), _prose(flag.text)]
            for flag in command.flags
        )
        parts += [f"## {command.name}", _prose(command.summary), f"```sh\n{command.example}\n```"]
        parts.append(_table(["flag", "value", "default", "meaning"], rows))
    return "\n\n".join(parts)


def settings_page() -> str:
    """Every dataclass in `bertjax.config` or nested in one, with its fields."""
    parts = ["# Config fields", _docstring(bertjax.config)]
    for kind in _configs():
        parts += [f"## {kind.__name__}", _docstring(kind), _fields(kind)]
    return "\n\n".join(parts)


def _configs() -> list[type]:
    public = [getattr(bertjax.config, name) for name in bertjax.config.__all__]
    found: list[Any] = [kind for kind in _with_types_used(public) if dataclasses.is_dataclass(kind)]
    return sorted(found, key=lambda kind: kind.__name__)


def python_page() -> str:
    """Every name in `bertjax.__all__` and in its modules' own, and the classes that they return."""
    top = {name: getattr(bertjax, name) for name in bertjax.__all__ if name != "config"}
    modules = [bertjax, *(x for x in top.values() if isinstance(x, types.ModuleType))]
    parts = [
        "# Python API",
        "The `run` functions take [configs](settings.md). A member that no other page shows is not "
        "[promised](contributing.md#what-must-keep-working) to stay.",
    ]
    public = []
    for module in modules:
        parts += [f"## {module.__name__}", _docstring(module)]
        for name in module.__all__:
            if not isinstance(value := getattr(module, name), types.ModuleType):
                parts += _entry(f"{module.__name__}.{name}", value)
                # A task's members lead on to the trainer's private classes.
                public += [] if module is bertjax.extend else [value]
    parts.append("## Results and other types")
    for kind in _with_types_used(public)[len(public) :]:
        if kind not in _configs():
            parts += _entry(kind.__name__, kind)
    return "\n\n".join(parts)


def _with_types_used(public: list[Any]) -> list[Any]:
    """`public`, then each of our classes that its functions return or its fields hold, in turn."""
    found = list(public)

    def visit(hint: Any) -> None:
        for argument in typing.get_args(hint):
            visit(argument)
        if isinstance(hint, type) and hint.__module__.startswith("bertjax") and hint not in found:
            found.append(hint)

    for value in found:
        if value not in public and _members(value):
            continue  # An object such as the tokenizer, whose own parts are private.
        functions = [value] if inspect.isfunction(value) else []
        if isinstance(value, type):
            functions = [x for x in _members(value).values() if inspect.isfunction(x)]
            for name, hint in typing.get_type_hints(value).items():
                visit(None if name.startswith("_") else hint)
        for function in functions:
            for form in typing.get_overloads(function) or [function]:
                visit(inspect.signature(form).return_annotation)
    return found


def _members(kind: type) -> dict[str, Any]:
    """The public methods and properties that bertjax defines for a class."""
    return {
        name: member
        for name, member in inspect.getmembers(kind)
        if inspect.isfunction(function := getattr(member, "fget", member))
        and function.__module__.startswith("bertjax")
        and not name.startswith("_")
    }


def _entry(name: str, value: Any, level: int = 3) -> Iterator[str]:
    """The heading, signature and docstring of a name and, for a class, of its public members."""
    yield f"{'#' * level} `{name}`"
    if isinstance(value, property):
        yield _docstring(value)
    elif inspect.isfunction(value):
        forms = typing.get_overloads(value) or [value]
        lines = "\n".join(_signature(name.rpartition(".")[2], form) for form in forms)
        yield from (f"```python\n{lines}\n```", _docstring(value))
    elif isinstance(value, type):
        yield from (_docstring(value), _fields(value))
        for member, each in _members(value).items():
            yield from _entry(f"{value.__name__}.{member}", each, level + 1)
    else:
        yield _code(repr(value))


def _signature(name: str, function: Any) -> str:
    signature = inspect.signature(function)
    parameters = [each for each in signature.parameters.values() if each.name != "self"]
    line = name + _unqualified(str(signature.replace(parameters=parameters)))
    if len(line) <= 90:
        return line
    lines = []
    for each in parameters:
        if each.kind is each.KEYWORD_ONLY and "    *," not in lines:
            lines.append("    *,")
        lines.append(f"    {_unqualified(str(each))},")
    ending = _unqualified(str(signature.replace(parameters=[]))).removeprefix("(")
    return "\n".join([f"{name}(", *lines, ending])


def _fields(kind: type) -> str:
    """A table of a class's public fields, or nothing if it has none."""
    texts, defaults = field_texts(kind), getattr(kind, "_field_defaults", {})
    if dataclasses.is_dataclass(kind):
        defaults = {field.name: field.default for field in dataclasses.fields(kind)}
    rows = []
    for name, hint in typing.get_type_hints(kind).items():
        default = defaults.get(name, dataclasses.MISSING)
        hidden = default is dataclasses.MISSING or dataclasses.is_dataclass(default)
        shown = _code(_unqualified(inspect.formatannotation(hint)))
        if dataclasses.is_dataclass(hint) and hint in _configs():
            shown = f"[{shown}](settings.md#{shown.strip('`').lower()})"
        if not name.startswith("_"):
            value = "" if hidden else repr(default)
            rows.append([_code(name), shown, _code(value), _prose(texts.get(name, ""))])
    return _table(["field", "type", "default", "meaning"], rows) if rows else ""


def _unqualified(code: str) -> str:
    """`collections.abc.Iterator[str]` as `Iterator[str]`, and a default config as its class."""
    code = re.sub(r"\b(?:bertjax|collections|flax|jax|pathlib|typing)(?:\.\w+)*\.(?=\w)", "", code)
    code = re.sub(r"numpy\.ndarray\[.*?dtype\[numpy\.(\w+)\]\]", r"NDArray[\1]", code)
    return re.sub(r"(?<=Config)\(\w+=[^()]*\)", "()", code)


def _docstring(value: Any) -> str:
    text = inspect.getdoc(value) or ""
    if isinstance(value, type) and text.startswith(f"{value.__name__}("):
        return ""  # The signature that dataclasses and named tuples use when they have none.
    return "\n\n".join(map(_escaped, text.split("\n\n")))


def _prose(text: str) -> str:
    """A docstring as one line, for a table's cell."""
    return _escaped(" ".join(text.split()))


def _escaped(text: str) -> str:
    """A paragraph in which only code and tables are Markdown, so `<unk>` and `R-*` survive."""
    if text.startswith(("    ", "|")):
        return text
    parts = re.split(r"(`[^`]*`)", text)
    parts[::2] = (re.sub(r"([\\*|\[])", r"\\\1", html.escape(x, quote=False)) for x in parts[::2])
    return "".join(parts)


def _code(text: str) -> str:
    return f"`{text}`" if text else ""


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
