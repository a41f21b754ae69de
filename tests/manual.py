"""The manual's code blocks, and its two generated references. `python -m tests.manual` rewrites those."""

import inspect
import pkgutil
import re
from collections import Counter
from functools import cache, cached_property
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
A table is rounded on a terminal. Elsewhere it is CSV, in which text that a spreadsheet would run gets a leading `'`.

`STORE` is a folder or an `s3://` prefix, and `STORE@REF` reads a tag or a version number.
`tilebank COMMAND --help` adds examples, and each command is also [one call in Python](python.md).
[Installing](install.md#shell-completion) has shell completion.
"""
SHARED = """## Shared options

These mean the same in every command that lists them as shared.
"""
PYTHON = """# Python

Each [command](cli.md) on a store is a method of `tilebank.open(STORE)`, and its heading here leads to the command's
description. `**options` stands for the keywords that are named like its options, such as `dry_run` for `--dry-run`. A
repeatable one takes a list, and None leaves one out. `help()` shows a method's whole signature and text, and `Store` is
typed for mypy and editors. Tables are polars frames, and messages go to the logger `tilebank`.

Each `cohort=` takes a `Cohort` as well as a name. Where a command selects slides it also takes a frame of ids, and
`train`, `probe`, `predict`, `heatmap` and `export` read the version that a `Cohort` is pinned to.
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
    "Bags": "start_pass sample draw read fill positions fill_positions",
    "Run": "read table check weights description save network of write write_participants require_same_as scored "
    "settings models tiling training cohorts positive hashes method compared scored_cohorts status is_own given "
    "folder_of learned preset_of",
}
# The methods of `Store` that are not called as their command is.
COMMAND_OF = {
    "import_features": "import",
    "ingest_patches": "ingest",
    "ingest_spots": "ingest",
    "add_labels": "labels",
    "derive_label": "derive",
}
# Their docstrings say more than their commands' help.
TOLD_WHOLE = {"ingest_patches", "ingest_spots", "derive_label", "predict"}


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


@cache
def commands():
    """The context of each command, by its name."""
    root = click.Context(main, info_name="tilebank", **main.context_settings)
    return {name: click.Context(main.get_command(root, name), root, name) for name in sorted(main.list_commands(root))}


def options_of(context):
    """The (flags, help) rows of a command's `--help`."""
    options = [each for each in context.command.params if isinstance(each, click.Option)]
    return [row for each in options if (row := each.get_help_record(context))]


def flag_of(row):
    return row[0].split()[0].rstrip(",")


def shared_options():
    """For each flag, its commonest row if several commands have that."""
    shared = {}
    for row, count in Counter(row for context in commands().values() for row in options_of(context)).most_common():
        if count > 1:
            shared.setdefault(flag_of(row), row)
    return sorted(shared.values())


def command_reference():
    shared, page = shared_options(), click.HelpFormatter(width=110)
    page.write_dl(shared)
    sections = [COMMANDS, SHARED, f"```text\n{page.getvalue()}```\n"]
    for name, context in commands().items():
        page, rows = click.HelpFormatter(width=110), options_of(context)
        arguments = [piece for piece in context.command.collect_usage_pieces(context) if piece != "[OPTIONS]"]
        page.write_usage(context.command_path, " ".join(arguments), prefix="")
        context.command.format_help_text(context, page)
        context.command.format_epilog(context, page)
        with page.indentation():
            if rows:
                page.write_paragraph()
            if own := [row for row in rows if row not in shared]:
                page.write_dl(own)
            if flags := [flag_of(row) for row in rows if row in shared]:
                page.write_text(f"Shared options: {' '.join(flags)}")
        text = re.sub(r" +$", "", page.getvalue(), flags=re.MULTILINE)
        text = re.sub(r"\n(\n +\$ .*)+", "", text).rstrip()  # the guides have examples, which are run
        sections.append(f"## {name}\n\n```text\n{text}\n```\n")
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
        command = COMMAND_OF.get(name, name) if kind.__name__ == "Store" else None
        if first_names.setdefault(member, title) != title:
            yield f"### {title}\n\nAnother name for `{first_names[member]}`.\n"
        elif command in commands():
            yield f"### [{title}](cli.md#{command})\n\n{beside_its_command(name, member, commands()[command])}"
        else:
            yield f"### {title}\n\n" + ("" if is_property else signature(name, member, 1) + "\n") + prose(member)


def beside_its_command(name, method, context):
    """A method without what its command says. That leaves what it returns, and the keywords that are no option."""
    flags = {flag for each in context.command.params for flag in each.opts if flag.startswith("-")}
    options = {flag.lstrip("-").replace("-", "_") for flag in flags}
    keywords = [each for each in inspect.signature(method).parameters.values() if each.kind == each.KEYWORD_ONLY]
    optional = {each.name for each in keywords if each.default is not each.empty}
    own = optional - options - {each.name for each in context.command.params}
    telling = re.compile("|".join(["[Rr]eturn", r"\b[Aa] row\b", *(f"`{word}`" for word in own)]))
    paragraphs = [each for each in prose(method).strip().split("\n\n") if name in TOLD_WHOLE or telling.search(each)]
    hidden = () if name.startswith("ingest_") else optional & options  # these take only some of the options
    return "\n".join([signature(name, method, 1, hidden), *(f"{each}\n" for each in paragraphs)])


def signature(name, function, bound=0, hidden=()):
    """Without the arguments' types, which would bury their names. `**options` stands for several `hidden` ones."""
    whole = inspect.signature(function)
    parameters = [
        each.replace(annotation=each.empty, default=_shown(each.default))
        for each in list(whole.parameters.values())[0 if inspect.ismethod(function) else bound :]
    ]
    if len(hidden) > 1:
        parameters = [each for each in parameters if each.name not in hidden]
        parameters.append(inspect.Parameter("options", inspect.Parameter.VAR_KEYWORD))
    result = whole.return_annotation
    result = re.sub(r"[\w.]+\.", "", result if isinstance(result, str) else inspect.formatannotation(result))
    line = f"{name}{inspect.Signature(parameters)} -> ".replace("=Ellipsis", "=...") + result.replace("'", "")
    return f"`{line.removesuffix(' -> None')}`\n"


def _shown(default):
    return ... if inspect.isfunction(default) else default


def prose(target):
    return re.sub(r"docs/([\w-]+\.md)", r"[\1](\1)", inspect.getdoc(target)) + "\n"


REFERENCES = {"cli.md": command_reference, "python.md": python_reference}

if __name__ == "__main__":
    for name, write in REFERENCES.items():
        (ROOT / "docs" / name).write_text(write())
