"""From the recipes in a run to the encoders that repeat them.

A recipe is only compared. The encoders come from the catalogue, from installed plug-ins and timm, or from the user.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from tilebank.errors import EncoderError, listing
from tilebank.evaluate.runs.records import differences
from tilebank.models import catalogue, recipes, weights
from tilebank.models.encoder import MEAN_TOKEN, Encoder, EncoderRecord, SlideEncoder
from tilebank.models.slide.runner import SlideRunner
from tilebank.models.tile.runner import Runner
from tilebank.names import model_name
from tilebank.store.write.draft import without_paths
from tilebank.store.write.entries import as_json

Recipe = Mapping[str, Any]


@dataclass
class RunEncoders:
    """The encoders of some models, each named so that it stores its model under the run's name for it."""

    given: Sequence[EncoderRecord]  # by the user
    by_model: dict[str, EncoderRecord] = field(default_factory=dict)  # with those that only slide encoders read
    recipes: dict[str, Recipe] = field(default_factory=dict)

    @classmethod
    def of(cls, models: Mapping[str, Mapping[str, Any]], given: Sequence[EncoderRecord]) -> "RunEncoders":
        found = cls(given)
        # Tile encoders come first, as a slide encoder may read one that the run has a name for.
        for name, model in sorted(models.items(), key=lambda item: "tiles" in item[1]["recipe"]):
            found.add(name, model["recipe"])
        return found

    @property
    def mean_token(self) -> bool:
        return any(map(_is_mean_token, self.recipes.values()))

    def add(self, model: str, recipe: Recipe) -> None:
        """Find the encoder whose vectors have this recipe."""
        if not {"architecture", "weights", "pooling"} <= recipe.keys():
            raise EncoderError(
                f"The run's {model} vectors were imported or added, so nothing tells tilebank how to make them. "
                "Extract these slides with the same tool, import them, and use `predict RUN STORE --cohort`."
            )
        problems = []
        for record in self._candidates(model, recipe):
            try:
                named, made = self._made_by(record, model, recipe)
            except EncoderError as error:
                problems.append(str(error))
                continue
            if changes := differences(dict(recipe), without_paths(as_json(made))):
                problems.append(f"{record.origin} has another recipe ({listing(changes, 3)}).")
                continue
            self.by_model[model], self.recipes[model] = named, recipe
            return
        raise EncoderError(
            " ".join([f"No encoder at hand made the run's {model} vectors, of {recipe['architecture']}.", *problems])
            + " Name it with --encoder as it was named to `ingest`, such as --encoder uni@weights.bin or FILE.toml."
        )

    def _candidates(self, model: str, recipe: Recipe) -> Iterator[EncoderRecord]:
        """The encoders to try, the likeliest first. Weights are downloaded only where nothing else can be meant."""
        kind = SlideEncoder if "tiles" in recipe else Encoder
        names = {model, _encoder_name(model, recipe)}
        given = [record for record in self.given if isinstance(record, kind)]
        yield from sorted(given, key=lambda record: record.name not in names)
        alike = [
            record for record in catalogue.builtin().values() if isinstance(record, kind) and _fits(record, recipe)
        ]
        yield from (record for record in alike if record.name in names)
        others = [record for record in alike if record.name not in names]
        yield from (record for record in others if not record.weights or weights.locate(record))
        if installed := catalogue.installed(_encoder_name(model, recipe), recipe["architecture"]):
            yield installed
        elif len(alike) == 1:
            yield from (record for record in others if record.weights and not weights.locate(record))

    def _made_by(self, record: EncoderRecord, model: str, recipe: Recipe) -> tuple[EncoderRecord, Recipe]:
        """The record under the name that gives this model, and that model's recipe if the record makes it."""
        record = replace(record, name=_encoder_name(model, recipe))
        if isinstance(record, Encoder):
            outputs = list(Runner([record], mean_token=_is_mean_token(recipe)).outputs.values())
        else:
            assert isinstance(record, SlideEncoder)
            reads = [self._input(record, number, each) for number, each in enumerate(recipe["tiles"])]
            record = replace(record, reads=reads)
            outputs = SlideRunner(
                record, {name: (self.recipes[name]["dim"], self.recipes[name]) for name in reads}
            ).outputs
        return record, next((output.recipe for output in outputs if output.name == model), {})

    def _input(self, reader: SlideEncoder, number: int, recipe: Recipe) -> str:
        """The name of a model that a slide encoder reads."""
        if known := [name for name, held in self.recipes.items() if held == recipe]:
            return known[0]
        usual = reader.expects[number] if number < len(reader.expects) else _usual_name(recipe)
        name = usual.removesuffix("_mean") + "_mean" * _is_mean_token(recipe)
        while name in self.recipes or name == reader.name:
            name = f"other_{name}"
        self.add(name, recipe)
        return name


def _is_mean_token(recipe: Recipe) -> bool:
    return str(recipe.get("pooling", "")).startswith(MEAN_TOKEN)


def _encoder_name(model: str, recipe: Recipe) -> str:
    if "tiles" in recipe:
        return model if recipe["pooling"] in ("slide", "mean of the tiles") else model.removesuffix("_tiles")
    return model.removesuffix("_mean") if _is_mean_token(recipe) else model


def _usual_name(recipe: Recipe) -> str:
    fitting = (name for name, record in catalogue.builtin().items() if _fits(record, recipe))
    return next(fitting, model_name(recipe.get("architecture", "tile")))


def _fits(record: EncoderRecord, recipe: Recipe) -> bool:
    return all(recipe.get(term) == without_paths(value) for term, value in recipes.declared(record).items())
