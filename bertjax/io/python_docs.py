"""The English prose that ships with Python: a corpus that needs no download."""

import ast
import functools
import json
import re
import sysconfig
import textwrap
import warnings
from collections.abc import Iterator
from pathlib import Path

NAME = "builtin:python-docs"

# Tests, installed packages, generated tables, and parts that distributions often leave out.
_LEFT_OUT = re.compile(
    r"tests?|.*-packages|config-.*|__\w+__|encodings|ensurepip|idlelib|lib2to3|distutils"
    r"|pydoc_data|tkinter|turtle.*|_sysconfigdata.*|sitecustomize\.py"
)
_CODE = re.compile(r">>>|^\s*(?:\.\.\.|\$ |[|+#])|::=|->|[-=*~]{4}|\S {4,}\S", re.MULTILINE)
_PLAIN_WORD = re.compile(r"""[("']?[A-Za-z][a-z'’-]*[)"']?[.,;:?!]*""")


@functools.cache
def as_jsonl() -> bytes:
    """Returns JSONL with a row for each pydoc topic, and for each standard module's docstrings."""
    library = Path(sysconfig.get_path("stdlib"))
    seen: set[str] = set()
    records = []
    for texts in (*_topics(library), *map(_docstrings, _modules(library))):
        paragraphs = dict.fromkeys(p for text in texts for p in _prose(text) if p not in seen)
        seen.update(paragraphs)
        if paragraphs:
            records.append(json.dumps({"text": "\n\n".join(paragraphs)}) + "\n")
    return "".join(records).encode()


def _topics(library: Path) -> Iterator[list[str]]:
    for node in _parse(library / "pydoc_data" / "topics.py"):
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Dict):
            yield from ([text] for _, text in sorted(ast.literal_eval(node.value).items()))


def _modules(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if _LEFT_OUT.fullmatch(path.name):
            continue
        if path.is_dir():
            yield from _modules(path)
        elif path.suffix == ".py":
            yield path


def _parse(path: Path) -> list[ast.stmt]:
    """Returns a module's statements. Importing some modules would open a window or a browser."""
    with warnings.catch_warnings(action="ignore"):
        return ast.parse(path.read_bytes()).body if path.exists() else []


def _docstrings(path: Path) -> Iterator[str]:
    pending = _parse(path)[::-1]
    while pending:
        match pending.pop():
            case ast.Expr(ast.Constant(str(text))):
                first, _, rest = text.partition("\n")
                yield f"{first.strip()}\n{textwrap.dedent(rest)}"
            case ast.ClassDef(body=body):
                pending.extend(body[::-1])
            case ast.FunctionDef(body=body) | ast.AsyncFunctionDef(body=body):
                pending.append(body[0])


def _prose(text: str) -> Iterator[str]:
    """Yields the paragraphs that read as sentences, unwrapped."""
    for paragraph in re.split(r"\n\s*\n", text):
        words = paragraph.split()
        if len(words) < 4 or words[-1][-1] not in ".:?!" or _CODE.search(paragraph):
            continue
        if sum(_PLAIN_WORD.fullmatch(word) is not None for word in words) >= 0.7 * len(words):
            yield " ".join(words)
