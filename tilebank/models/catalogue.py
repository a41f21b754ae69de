"""From what a user types after `--model` to an encoder's record. Nothing here imports torch."""

import dataclasses
import difflib
import tomllib
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from tilebank.errors import EncoderError, listing
from tilebank.models import weights
from tilebank.models.encoder import Encoder, EncoderRecord, SlideEncoder
from tilebank.names import RESERVED, model_name, split_names

ENTRY_POINTS = "tilebank.encoders"
STATISTICS = {
    "imagenet": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "half": ((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
    "clip": ((0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)),
}
# What a transformers checkpoint may hold beside its vision model.
OTHER_HEADS = r"^(\w*classifier|decoder|text_|logit_|((vit|deit)\.)?pooler\.dense).*|.*position_ids$"

Spec = str | Path | EncoderRecord


def resolve_all(specs: Spec | Iterable[Spec]) -> tuple[list[Encoder], list[SlideEncoder]]:
    """The tile encoders and the slide encoders among `specs`, each once."""
    records: dict[str, EncoderRecord] = {}
    for record in map(resolve, [specs] if isinstance(specs, Spec) else specs):
        if records.setdefault(record.name, record) != record:
            raise EncoderError(f"Two encoders would be stored as {record.name}. Rename one with NAME=ENCODER.")
    found = records.values()
    return [r for r in found if isinstance(r, Encoder)], [r for r in found if isinstance(r, SlideEncoder)]


def resolve(spec: Spec) -> EncoderRecord:
    """The record of `[NAME=]ENCODER[:TILE_MODEL][@WEIGHTS]`, `timm:NAME`, `hf:REPO[@REVISION]` or `FILE.toml`.

    Its `name` is the column that its vectors are stored under.
    """
    if isinstance(spec, EncoderRecord):
        name = spec.name
        record = spec
    else:
        name, equals, source = str(spec).partition("=")
        if not equals or Path(spec).is_file():
            name = ""
            source = str(spec)
        record = _find(source)
    name = model_name(name or record.name)
    if name in RESERVED:
        raise EncoderError(f"{name} is a column of the tiles table. Choose another name with NAME=ENCODER.")
    return dataclasses.replace(record, name=name)


@cache
def builtin() -> dict[str, EncoderRecord]:
    """The catalogue, by name."""
    records: dict[str, EncoderRecord] = {}
    for name, fields in tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8")).items():
        records[name] = _record({"name": name, "checked": "architecture", **fields}, records)
    return records


def installed(name: str, architecture: str) -> EncoderRecord | None:
    """The plug-in, or the model of timm's own list, whose vectors are stored under this name by default."""
    if name in _plugins() and name not in builtin():
        return _from_plugin(_plugins()[name])
    if not name.startswith(model_name(architecture)):
        return None
    import timm

    tagged = timm.list_pretrained()
    known = [*tagged, *(each.partition(".")[0] for each in tagged)]
    return next((resolve(f"timm:{each}") for each in known if model_name(each) == name), None)


def describe() -> list[dict[str, Any]]:
    """A row for each encoder of the catalogue and of installed plug-ins. Makes no network call."""
    plugins = [_from_plugin(entry) for name, entry in _plugins().items() if name not in builtin()]
    return [
        {
            "name": record.name,
            "kind": "tile" if isinstance(record, Encoder) else "slide",
            **{key: getattr(record, key) for key in ("dim", "tile_um", "tile_px", "licence", "gated", "checked")},
            "here": not record.weights or weights.locate(record) is not None,
            "weights": record.weights,
            "reads": list(getattr(record, "reads", ())),
            **(record.preprocessing if isinstance(record, Encoder) else {}),
        }
        for record in (*builtin().values(), *plugins)
    ]


def fetch(specs: Iterable[Spec]) -> dict[str, Path | None]:
    """Download these encoders' weights, so that they run with no network. Returns where each one's are."""
    records = list(map(resolve, specs))
    weights.check(records)
    for record in records:
        weights.config(record)
    return {record.name: weights.fetch(record) if record.weights else None for record in records}


def _find(source: str) -> EncoderRecord:
    """The record that a source names: a TOML file, a hub repository, a plug-in or an entry of the catalogue."""
    if source.lower().endswith(".toml"):
        return _from_toml(Path(source).expanduser())
    name, _, after = source.partition("@")
    if name.startswith(("timm:", "hf:")):
        return _from_hub(name, after or None)
    if ":" in name:
        name, _, models = name.partition(":")
        return _reading(_find(f"{name}@{after}"), models)
    plugins = {} if model_name(name) in builtin() else _plugins()
    if model_name(name) in plugins:
        record = _from_plugin(plugins[model_name(name)])
    elif model_name(name) in builtin():
        record = builtin()[model_name(name)]
    else:
        close = difflib.get_close_matches(model_name(name), [*builtin(), *plugins])
        hint = f" Did you mean {listing(close)}?" if close else ""
        if "+" in name:
            hint = " Give each encoder its own --model."
        raise EncoderError(
            f"There is no encoder {name!r}.{hint} `tilebank encoders` lists them; timm:NAME, hf:REPO and FILE.toml"
            " name others."
        )
    return _with_weights(record, str(Path(after).expanduser().absolute()) if after else None)


def _with_weights(record: EncoderRecord, source: str | None) -> EncoderRecord:
    return dataclasses.replace(record, weights=source, sha256="", revision=None) if source else record


def _reading(record: EncoderRecord, models: str) -> EncoderRecord:
    """A slide encoder's record, set to read these stored models and named after them."""
    if not isinstance(record, SlideEncoder):
        raise EncoderError(f"Only a slide encoder takes `:MODEL`, and {record.name} encodes tiles.")
    reads = [model_name(model) for model in split_names(models)]
    name = "_".join([record.name, *reads])
    if name in builtin():  # `chief:ctranspath` must not take the name of a tile encoder
        name = "_".join([record.name, "on", *reads])
    return dataclasses.replace(record, name=name, reads=reads)


def _plugins() -> dict[str, Any]:
    return {model_name(entry.name): entry for entry in entry_points(group=ENTRY_POINTS)}


def _from_plugin(entry: Any) -> EncoderRecord:
    try:
        record = entry.load()
    except Exception as error:
        raise EncoderError(f"The plug-in {entry.value} failed to load ({error}). Repair or uninstall it.") from error
    if not isinstance(record, EncoderRecord):
        raise EncoderError(f"The plug-in {entry.value} must be a tilebank.models.Encoder.")
    return dataclasses.replace(record, name=model_name(entry.name), origin="")


def _from_toml(path: Path) -> EncoderRecord:
    try:
        fields = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise EncoderError(f"Cannot read the encoder record {path}: {error}. It must be a UTF-8 TOML file.") from error
    if "weights" in fields and not weights.is_remote(str(fields["weights"])):
        fields["weights"] = str(path.parent.absolute() / Path(str(fields["weights"])).expanduser())
    return _record({"name": path.stem, "checked": "", **fields}, builtin())


def _record(fields: dict[str, Any], bases: Mapping[str, EncoderRecord]) -> EncoderRecord:
    """Build a record from its fields, filling in those of its `base` and its named `statistics`."""
    name = fields["name"]
    for key, known in (("base", bases), ("statistics", STATISTICS)):
        if key in fields and str(fields[key]) not in known:
            raise EncoderError(f"The record {name} has an unknown {key}. Choose among {listing(known, 100)}.")
    if "statistics" in fields:
        fields["mean"], fields["std"] = STATISTICS[fields.pop("statistics")]
    if "base" in fields:
        base = bases[fields.pop("base")]
        fields = vars(_with_weights(base, fields.get("weights"))) | {"origin": ""} | fields
    try:
        return SlideEncoder(**fields) if "reads" in fields else Encoder(**fields)
    except TypeError as error:
        problem = str(error).rpartition("__init__() ")[2]
        raise EncoderError(f"Correct the record {name}: {problem}. docs/encoders.md lists its fields.") from error


def _from_hub(spec: str, revision: str | None) -> EncoderRecord:
    """A record made from what a timm or transformers repository, or a copy of one, says about itself."""
    kind, _, name = spec.partition(":")
    if kind == "hf" and name and Path(name).expanduser().is_dir():
        source = str(Path(name).expanduser().resolve())
        name = Path(source).name
    else:
        source = f"hf:{name if kind == 'hf' else _timm_repository(name)}"
    origin = f"{spec}@{revision}" if revision else spec
    record = EncoderRecord(name=name, origin=origin, weights=source, revision=revision)

    def read(file: str) -> dict[str, Any]:
        return weights.read_json(weights.fetch(dataclasses.replace(record, files=[file])))

    config = read("config.json")
    try:
        fields = _timm_fields(config) if "architecture" in config else _transformers_fields(config, read)
    except (KeyError, TypeError) as error:
        raise EncoderError(f"{spec} does not say how to prepare images ({error!r}). Give a TOML record.") from error
    return _record(vars(record) | fields, {})


def _timm_repository(name: str) -> str:
    if "." not in name:  # only timm knows the default weights
        import timm

        if not timm.is_model_pretrained(name):
            raise EncoderError(f"timm has no pretrained model {name!r}. timm.list_pretrained() lists them.")
        name = f"{name}.{timm.get_pretrained_cfg(name).tag}"
    return f"timm/{name}"


def _timm_fields(config: dict[str, Any]) -> dict[str, Any]:
    data = config.get("pretrained_cfg", config)
    return {
        "loader": "timm_converted",
        "architecture": config["architecture"],
        "arguments": config.get("model_args", {}) | {"num_classes": 0} if "model_args" in config else {},
        "input_px": data["input_size"][-1],
        "licence": data.get("license", "unknown"),
        **{key: data[key] for key in ("mean", "std", "interpolation")},
    }


def _transformers_fields(config: dict[str, Any], read: Callable[[str], dict[str, Any]]) -> dict[str, Any]:
    processor = read("preprocessor_config.json")
    code = config.get("auto_map", {})
    if "--" in str(code):
        raise EncoderError("That model runs code from another repository, which cannot be pinned. Give a TOML record.")
    size = processor["crop_size" if processor.get("do_center_crop") else "size"]
    normalised = processor.get("do_normalize", True)
    return {
        "loader": "transformers",
        "architecture": config["model_type"],
        "config": "config.json",
        "remote_code": "AutoModel" in code,
        "rename": [(OTHER_HEADS, "")],
        "mean": processor["image_mean"] if normalised else (0, 0, 0),
        "std": processor["image_std"] if normalised else (1, 1, 1),
        "input_px": size if isinstance(size, int) else size.get("height") or size["shortest_edge"],
        "interpolation": "bilinear" if processor.get("resample", 2) == 2 else "bicubic",
    }
