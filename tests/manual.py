"""The manual's code blocks, and its two generated references. `python -m tests.manual` rewrites those."""

import inspect
import pkgutil
import re
import textwrap
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import click

from tilebank import errors
from tilebank.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
COMMANDS = """# Commands

Results go to stdout, and progress and messages to stderr. The exit status is 0 when done, 1 when failed or partly done,
and 2 for wrong usage, which includes an empty value, or two for an option that selects data and is not repeatable.
After SIGTERM it is 143, except for `ingest` and `explore`.
In CSV that does not go to a terminal, text that a spreadsheet would run as a formula gets a leading `'`.

`STORE` is a folder or an `s3://` prefix, and `STORE@REF` reads a tag or a version number.
Each command is also [one call in Python](python.md). [Installing](install.md#shell-completion) has shell completion.
"""
PYTHON = """# Python

Each [command](cli.md) on a store is a method of `tilebank.open(STORE)` with the same name, except `import`
(`import_features`) and `ingest --patches` or `--spots` (`ingest_patches`, `ingest_spots`). Options are keywords, and
tables are polars frames. Messages go to the logger `tilebank`.

`Store` is typed, so mypy and editors check a script's calls. A misspelt option, or a value of the wrong kind, raises
`OptionError`, and None leaves an option out. Each `cohort=` takes a `Cohort` as well as a name. Where a command selects
slides it also takes a frame of ids, and `train`, `probe`, `predict`, `heatmap` and `export` read the version that a
`Cohort` is pinned to. A command that acts on whole cohorts, such as `remove`, refuses a `Cohort` that is only a part.

This page is made from the signatures and docstrings. `help()` on a method shows its types too.
[Your own encoder](encoders.md#your-own-encoder) has `tilebank.models.Encoder`.
"""
# What the Python reference covers. A class shows its documented methods and properties, and the fields named here.
API = {
    "tilebank.open": "",
    "tilebank.api.Store": "version",
    "tilebank.query.cohort.Cohort": "",
    "tilebank.query.bags.bags.Bags": "classes",
    "tilebank.query.bags.reader.Bag": "vectors xy slide_ids cohort patient_id label",
    "tilebank.query.bags.loader.Loader": (
        "shuffle drop_last pin_memory num_workers multiprocessing_context rank world_size"
    ),
    "tilebank.query.bags.matrices.TileMatrix": "vectors frame",
    "tilebank.query.bags.matrices.Matrix": "vectors frame",
    "tilebank.evaluate.runs.training_run.Run": "path summary metrics splits left_out",
    "tilebank.predict": "",
    "tilebank.report": "",
    "tilebank.evaluate.delong": "",
}
# These have docstrings, but only tilebank calls them.
INTERNAL = {
    "Cohort": "at whole_names",
    "Bags": "start_pass sample read fill",
    "Run": "read table check weights description save network of write write_participants require_same_as scored "
    "settings models tiling training cohorts positive hashes method compared scored_cohorts status",
}


class Block(NamedTuple):
    page: Path
    line: int
    language: str
    text: str

    def __str__(self):
        return f"{self.page.name}:{self.line}"


def blocks():
    for page in PAGES:
        text = page.read_text()
        for found in re.finditer(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
            yield Block(page, text.count("\n", 0, found.start()) + 1, *found.groups())


def command_reference():
    root = click.Context(main, info_name="tilebank", terminal_width=110, **main.context_settings)
    sections = [COMMANDS]
    for name in main.list_commands(root):
        command = main.get_command(root, name)
        text = command.get_help(click.Context(command, root, name))
        lines = [line for line in text.splitlines() if "Show this message and exit" not in line]
        sections.append(f"## {name}\n\n```text\n" + "\n".join(lines).removesuffix("\nOptions:").strip() + "\n```\n")
    return "\n".join(sections)


def python_reference():
    sections = [PYTHON]
    for path, fields in API.items():
        target = pkgutil.resolve_name(path)
        if not inspect.isclass(target):
            sections.append(f"## {path}\n\n{signature(path, target)}\n{prose(target)}")
            continue
        sections.append(f"## {target.__name__}\n\n{prose(target)}")
        if fields:
            assert set(fields.split()) <= {
                *dir(target),
                *getattr(target, "__dataclass_fields__", inspect.get_annotations(target)),
            }, path
            sections.append(f"Attributes: {', '.join(f'`{name}`' for name in fields.split())}.\n")
        sections += members(target, skip=f"{fields} {INTERNAL.get(target.__name__, '')}".split())
    rows = [
        f"| `{name}` | `{kind.__base__.__name__}` | {kind.__doc__} |\n"
        for name, kind in vars(errors).items()
        if inspect.isclass(kind) and issubclass(kind, errors.TilebankError)
    ]
    head = "## Errors\n\nThese are in `tilebank.errors`.\n\n| class | is a | meaning |\n| --- | --- | --- |\n"
    return "\n".join([*sections, head + "".join(rows)])


def members(kind, skip):
    first_names = {}
    bases = [base for base in reversed(kind.__mro__) if base.__module__.startswith("tilebank")]
    for name in dict.fromkeys(name for base in bases for name in vars(base)):
        member = getattr(kind, name, None)
        is_property = isinstance(member, property | cached_property)
        if name.startswith("_") or name in skip or not ((is_property or inspect.isroutine(member)) and member.__doc__):
            continue
        title = f"{kind.__name__}.{name}"
        if first_names.setdefault(member, title) != title:
            yield f"### {title}\n\nAnother name for `{first_names[member]}`.\n"
        else:
            yield f"### {title}\n\n" + ("" if is_property else signature(name, member, 1) + "\n") + prose(member)


def signature(name, function, bound=0):
    """Without the arguments' types, which would bury their names."""
    whole = inspect.signature(function)
    parameters = [
        each.replace(annotation=each.empty, default=_shown(each.default))
        for each in list(whole.parameters.values())[0 if inspect.ismethod(function) else bound :]
    ]
    result = whole.return_annotation
    result = re.sub(r"[\w.]+\.", "", result if isinstance(result, str) else inspect.formatannotation(result))
    line = f"{name}{inspect.Signature(parameters)} -> ".replace("=Ellipsis", "=...") + result.replace("'", "")
    return f"```text\n{textwrap.fill(line, 110, subsequent_indent='    ', break_on_hyphens=False)}\n```\n"


def _shown(default):
    return ... if inspect.isfunction(default) else default


def prose(target):
    return re.sub(r"docs/([\w-]+\.md)", r"[\1](\1)", inspect.getdoc(target)) + "\n"


REFERENCES = {"cli.md": command_reference, "python.md": python_reference}

if __name__ == "__main__":
    for name, write in REFERENCES.items():
        (ROOT / "docs" / name).write_text(write())
