"""Reading a study file. Its top-level keys are every task's defaults."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, field, fields, replace
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

from tilebank.errors import InputError, listing
from tilebank.evaluate import presets
from tilebank.evaluate.runs import local_paths
from tilebank.evaluate.study import limits
from tilebank.evaluate.study.size import StudySize
from tilebank.evaluate.study.task import FILE_OPTIONS, STATUS_OPTIONS, Task, is_path
from tilebank.names import identifier, model_name, split_names
from tilebank.options import require_known

EXAMPLES = Path(__file__).with_name("examples")
T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class Download:
    """A public data set's layout. Paths are globs below the folder that holds `marker`, by default the first path.

    A glob may be several with `|` between them, of which the first that matches counts.
    """

    kind: str  # patches, spots, slides or features
    source: str = ""
    paths: list[str]
    marker: str = ""
    files: dict[str, str] = field(default_factory=dict)  # ingest options that name a file or folder
    options: dict[str, Any] = field(default_factory=dict)
    sheet: str = ""
    header: list[str] = field(default_factory=list)  # of a sheet that has none
    table: str = ""  # SQL over `files` and `sheet`
    draw: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Draw:
    """A seeded split within each class of `by`, written to the column `into`."""

    by: str
    into: str
    seed: int
    shares: dict[str, float]


@dataclass(frozen=True, kw_only=True)
class Facts:
    """What is known of a model's pretraining."""

    slides: float | None = None
    patients: float | None = None
    sites: float | None = None
    pairs: float | None = None
    parameters: float | None = None
    share: dict[str, float] = field(default_factory=dict)  # by cancer
    encodes: str = ""  # the tile model whose vectors a slide encoder took


@dataclass(frozen=True, kw_only=True)
class Study:
    """A study file, with each field named as its key."""

    title: str = "Study"
    task: list[Task]
    averages: list[list[str]] | None = None
    model: dict[str, dict[str, Any]] = field(default_factory=dict)
    skip_missing: bool = False
    threads: int = 1

    @property
    def own_aggregators(self) -> list[str]:
        """The user's classes that it names."""
        return sorted({name for task in self.task for name in task.aggregators} - presets.DEFAULTS.keys())


def stored_name(spec: str) -> str:
    """The name under which a model is stored: NAME for `NAME=ENCODER`."""
    return "+".join(model_name(part.partition("=")[0]) for part in split_names(spec))


def example(name: str) -> str:
    """The text of a study that ships with tilebank."""
    names = sorted(path.stem for path in EXAMPLES.glob("*.toml"))
    if name not in names:
        raise InputError(f"There is no study file or example {name!r}. The examples are: {listing(names)}.")
    return (EXAMPLES / f"{name}.toml").read_text("utf-8")


def read_study(source: str | os.PathLike[str], models: list[str]) -> tuple[Study, str]:
    """Read and check a study file or an example, and return it with its text. `models`, if any, replace its own."""
    path = Path(source).expanduser()
    try:
        if path.is_file():
            limits.require(path.stat().st_size, limits.MAX_BYTES, "bytes in its file")
        text = path.read_text("utf-8-sig") if path.is_file() else example(os.fspath(source))
        limits.require_short_keys(text)
        data = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{source} is not TOML in UTF-8 ({error}). Correct it.") from None
    own = {name: data.pop(name) for name in _types(Study) if name in data}
    require_types(_types(Task) | _types(Study), data, str(source))
    tables = own.pop("task", [])
    if not _fits(tables, list[dict[str, Any]]) or not tables:
        raise InputError(f"{source} has no task. Add one under [[task]], with two brackets.")
    limits.require(len(tables), limits.MAX_TASKS, "tasks")
    read: dict[str, dict[str, Any]] = {}
    tasks = []
    taken = set()
    size = StudySize()
    for table in tables:
        name = str(table.get("name", table.get("label", data.get("label", "task"))))
        if identifier(name) in taken:
            raise InputError(f"Two tasks are named {name!r}. Give each a `name` of its own.")
        taken.add(identifier(name))
        base = table.pop("base", None)
        if base is not None and str(base) not in read:
            raise InputError(f"Task {name!r} is based on {base!r}, which is no earlier task. Correct its `base`.")
        earlier = read[str(base)] if base is not None else data
        read[name] = _inherit(earlier, table) | {"name": name}
        if models:
            read[name]["models"] = models
        tasks.append(_with_files_found(build(Task, read[name], f"Task {name!r}"), path.parent))
        size.add(tasks[-1])
    size.require_few_runs()
    study = build(Study, own | {"task": tasks}, str(source))
    for name, facts in study.model.items():
        build(Facts, facts, f"[model.{name}]")
    cohorts = {"default", *split_names(name for task in tasks for name in (task.cohort, *task.test))}
    for task in tasks:
        if not task.models:
            raise InputError(f"Task {task.name!r} has no `models`. List some, or pass --model.")
        if isinstance(task.rule, dict):  # a misspelt cohort would get the default rule
            require_known(task.rule, cohorts, f"The `rule` of task {task.name!r}", "key")
        if task.download:
            _check_download(task, f"The download of task {task.name!r}")
    listed = {stored_name(name) for task in tasks for name in task.models}
    limits.require(len(listed), limits.MAX_MODELS, "models")
    limits.require(len(study.averages or ()), limits.MAX_MODELS, "averages")
    for members in study.averages or ():
        if len(members) < 2 or not (models or listed >= set(map(stored_name, members))):
            raise InputError(f"An average takes two or more of the study's models, not {members}. Correct it.")
    if not 1 <= study.threads <= 1024:
        raise InputError(f"`threads` cannot be {study.threads}. Give a number from 1 to 1,024.")
    return study, text


def _inherit(earlier: dict[str, Any], table: dict[str, Any]) -> dict[str, Any]:
    """A task's table over the one that it inherits from. Its tables of options are merged key by key."""
    merged = {
        key: earlier.get(key, {}) | value
        for key, value in table.items()
        if key in ("train", "probe", "values", "swap") and isinstance(value, dict)
    }
    for name in merged.keys() & {"train", "probe"}:
        if chosen := table[name].keys() & STATUS_OPTIONS:  # it replaces an inherited one
            merged[name] = {key: value for key, value in merged[name].items() if key not in {*STATUS_OPTIONS} - chosen}
    return earlier | table | merged


def _with_files_found(task: Task, folder: Path) -> Task:
    """The task with each file that the working directory lacks looked for from the study file's `folder`."""

    def found(options: dict[str, Any]) -> dict[str, Any]:
        paths = {name: path for name in FILE_OPTIONS if isinstance(path := options.get(name), str) and path}
        beside = {name: local_paths.found_from(folder, path) for name, path in paths.items() if not is_path(path)}
        # A bare word is a label, unless a folder has that name.
        tables = {name: path for name, path in beside.items() if is_path(path)}
        return options | {name: path for name, path in tables.items() if Path(path).suffix or Path(path).is_dir()}

    return replace(task, train=found(task.train), probe=found(task.probe))


def _check_download(task: Task, where: str) -> None:
    download = build(Download, task.download, where)
    if not download.paths:
        raise InputError(f"{where} has no `paths`. List some.")
    if download.draw:
        shares = build(Draw, download.draw, f"{where}, in `draw`,").shares
        if not all(0 <= share <= 1 for share in shares.values()):
            raise InputError(f"{where} draws the shares {listing(shares.values())}. Give each from 0 to 1.")


def build(kind: type[T], table: Mapping[str, Any], where: str) -> T:
    """Make a dataclass from a TOML table, after checking its keys and types. `where` names the table in errors."""
    require_types(_types(kind), table, where)
    for each in fields(kind):  # type: ignore[arg-type]
        if each.default is MISSING and each.default_factory is MISSING and each.name not in table:
            raise InputError(f"{where} lacks `{each.name}`. Add it.")
    return kind(**table)


def _types(kind: Any) -> dict[str, Any]:
    return {each.name: each.type for each in fields(kind)}


def require_types(types: dict[str, Any], table: Mapping[str, Any], where: str) -> None:
    """Refuse a table with an unknown key, or a value of the wrong type."""
    require_known(table, types, where, "key")
    for key, value in table.items():
        if not _fits(value, types[key]):
            wanted = types[key].__name__ if type(types[key]) is type else str(types[key]).replace("typing.", "")
            raise InputError(f"{where}: `{key}` must be {wanted.removesuffix(' | None')}, not {value!r}. Correct it.")


def _fits(value: Any, kind: Any) -> bool:
    """Whether a TOML value has the type `kind`."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return any(_fits(value, each) for each in arguments)
    if origin is None:
        return kind is Any or type(value) is kind or (kind is float and type(value) is int)
    return type(value) is origin and all(_fits(v, arguments[-1]) for v in (value.values() if origin is dict else value))
