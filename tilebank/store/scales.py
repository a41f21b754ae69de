"""When tiles are of one scale. Scanners of one magnification differ by up to a quarter, and magnifications twofold."""

import polars as pl

from tilebank.errors import QueryError, count, listing
from tilebank.store.records import Grid, Slide, Vectors
from tilebank.store.snapshot import Snapshot
from tilebank.store.tilings import names_in

ANOTHER_SCALE = 1.5  # the ratio of two tile sizes from which they are never used together


def are_mixed(*sizes: float) -> bool:
    """Whether these tile sizes are too far apart to be used together."""
    return max(sizes) >= ANOTHER_SCALE * min(sizes)


def tile_sizes(snapshot: Snapshot, vectors: pl.DataFrame) -> pl.DataFrame:
    """The keys, `mpp` and `tile_um` of those rows of `snapshot.table(Vectors)` whose tiles' size is known.

    Rows without positions may have noted theirs, in µm or in pixels of a slide whose resolution came later.
    """

    def noted(name: str) -> pl.Expr:
        unknown = pl.when(pl.col("tile_um").is_null()).then("data")
        return unknown.str.json_path_match(f"$.provenance.{name}").cast(pl.Float64, strict=False)

    return (
        vectors.select(*Vectors.KEY, "grid", "data")
        .join(snapshot.table(Grid).select(*Grid.KEY, "tile_um"), on=Grid.KEY)
        .join(snapshot.table(Slide).select(*Slide.KEY, "mpp"), on=Slide.KEY)
        .select(*Vectors.KEY, "mpp", tile_um=pl.coalesce("tile_um", noted("tile_um"), noted("edge_px") * pl.col("mpp")))
        .filter(pl.col("tile_um") > 0)
    )


def require_one_scale(snapshot: Snapshot, slides: pl.DataFrame, models: tuple[str, ...], tiling: str) -> None:
    """Refuse slides whose tiles differ in scale, which a tiling of release 0.2.0, or of two stores, can hold."""
    vectors = snapshot.table(Vectors).filter(pl.col("model").is_in(models), pl.col("tiling").is_in(names_in(tiling)))
    known = tile_sizes(snapshot, vectors.join(slides.select(Slide.KEY), on=Slide.KEY, how="semi"))
    for (model,), sizes in known.sort("tile_um", *Slide.KEY).group_by("model", maintain_order=True):
        low, high = sizes["tile_um"][0], sizes["tile_um"][-1]
        if are_mixed(low, high):
            is_fine = sizes["tile_um"] < (low * high) ** 0.5
            fine, coarse = sizes.filter(is_fine), sizes.filter(~is_fine)
            raise QueryError(
                f"The {model} tiles of {tiling} are of several scales, which are never mixed: "
                f"{low:.3g} µm in {_named(fine)} and {high:.3g} µm in {_named(coarse)}. "
                f"Select the slides of one scale{_condition(fine, coarse)}, or import the files again "
                "under another --model, which gives each scale a tiling."
            )


def _named(slides: pl.DataFrame) -> str:
    return f"{count(len(slides), 'slide')} ({listing(slides['slide_id'], 3)})"


def _condition(fine: pl.DataFrame, coarse: pl.DataFrame) -> str:
    """The option that selects the coarser slides, where their resolution sets them apart."""
    if fine["mpp"].has_nulls() or coarse["mpp"].has_nulls():
        return ""
    below, above = fine["mpp"].sort()[-1], coarse["mpp"].sort()[0]
    return f', as with --where "mpp > {(below + above) / 2:.3g}"' if below * 1.02 < above else ""
