"""`ingest --tiling`: new encoders on tiles that are stored."""

import shutil

import numpy as np
import polars as pl
import pytest

import tilebank
from tests.ingest.importers.test_import import resnet  # noqa: F401
from tests.ingest.service.tools import ingest, make_slides, states
from tests.ingest.slides import make_slide, reference_tile
from tests.models.makers import stub
from tilebank.errors import ConflictError, InputError, QueryError, UsageError
from tilebank.ingest.encoding.reencoding import cosines
from tilebank.store.records import Grid, Vectors
from tilebank.store.write.tile_columns import write_tile_columns

OWN = "256um-224px"
TUMOR = {"tiling": OWN, "where": "region = 'tumor'", "models": "dear=mean_rgb"}


@pytest.fixture(scope="module")
def template(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    store = tilebank.open(folder / "bank", create=True)
    store.ingest(make_slides(folder / "slides", "abc", mpp=2.0), cohort="c", models="mean_rgb")
    store.labels(pl.DataFrame({"patient_id": [*"abc"], "age": [40, 60, 80]}), cohort="c")
    mark(store, "x >= 256 and slide_id != 'c'")
    return folder


@pytest.fixture
def store(template, tmp_path):
    return tilebank.open(shutil.copytree(template / "bank", tmp_path / "bank"))


def mark(store, condition):
    region = f"case when {condition} then 'tumor' else 'stroma' end as region"
    rows = store.sql(f"select slide_id, {region} from tiles where tiling = '{OWN}' order by y, x")
    grids = store.bank.snapshot.find(Grid, tiling=OWN)
    tables = ((grid, rows.filter(slide_id=grid.slide_id).select("region").to_arrow()) for grid in grids)
    write_tile_columns(store.bank, "region", ["c"], tables, {"command": "annotate"})


def places(store, model):
    return store.sql(f"select slide_id, x, y from tiles where {model} is not null order by 1, 3, 2").rows()


def test_chosen_tiles_pair_with_their_parent(store, cli):
    options = ["--cohort", "c", "--model", "dear=mean_rgb", "--tiling", OWN, "--where", "region = 'tumor'"]
    rows = cli("ingest", store.bank.folder.root, *options).stdout.splitlines()
    assert [row.split(",")[2:4] for row in rows[1:]] == [["stored", "4"], ["stored", "4"], ["no tile chosen", "0"]]
    store.refresh()
    assert places(store, "dear") == [(s, x, y) for s in "ab" for y in (0, 256) for x in (256, 512)]

    # One encoder under two names, so a tile that is paired rightly has the same vector twice.
    tiles = store.cohort("c").having("mean_rgb+dear").tiles("mean_rgb+dear", "region")
    assert len(np.unique(tiles.vectors, axis=0)) == 8 and (tiles.vectors[:, :3] == tiles.vectors[:, 3:]).all()
    assert set(tiles.frame["region"]) == {"tumor"}
    (child,) = set(store.sql("select tiling from features where model = 'dear'")["tiling"])
    named = store.cohort("c").having("dear").tiles("dear+mean_rgb", tiling=child, where="x > 300")
    assert (named.vectors == tiles.vectors[1::2]).all()

    both = "select array_concat(mean_rgb, dear) as v, region from tiles where dear is not null and mean_rgb is not null"
    joined = store.sql(f"{both} order by slide_id, y, x")
    assert joined["v"].to_list() == tiles.vectors.tolist() and set(joined["region"]) == {"tumor"}
    assert store.sql("select count(mean_rgb), count(dear) from tiles").row(0) == (18, 8)

    version = store.bank.snapshot.version
    again = ingest(store, (), **TUMOR | {"where": "REGION='tumor'"})
    assert states(again) == {"a": "already stored", "b": "already stored", "c": "no tile chosen"}
    assert store.refresh().bank.snapshot.version == version


def test_a_changed_column_leaves_no_earlier_choice(store, template):
    ingest(store, (), **TUMOR | {"models": ["dear=mean_rgb", "third=mean_rgb"]})
    before = places(store, "dear")
    mark(store, "(slide_id = 'a' and x >= 256) or (slide_id = 'c' and y = 0)")
    with pytest.raises(ConflictError, match=r"1 slide \(b\), where .* holds third .* --replace"):
        store.ingest(cohort="c", **TUMOR)
    assert places(store, "dear") == before
    # Slide b is not among the files, and loses its tiles all the same.
    assert states(ingest(store, template / "slides/c.tif", **TUMOR, replace=True)) == {"c": "stored"}
    assert places(store, "dear") == [*before[:4], ("c", 0, 0), ("c", 256, 0), ("c", 512, 0)]
    assert places(store, "third") == before[:4]


def test_a_condition_on_patients_takes_whole_slides_in_shards(store):
    options = {"tiling": OWN, "where": "age > 50", "models": ["dear=mean_rgb", "mean_dear=mean_pool:dear"]}
    rows = ingest(store, (), **options, shard="0/2") | ingest(store, (), **options, shard="1/2")
    assert states(rows) == {"b": "stored", "c": "stored"}
    held = store.sql("select slide_id, tiling, model, tiles from features where model like '%dear'").rows()
    assert sorted(held) == [(s, OWN, *model) for s in "bc" for model in (("dear", 6), ("mean_dear", 1))]


def test_an_encoder_of_more_pixels_gets_a_twin(store):
    ingest(store, (), tiling=OWN, models=stub(lambda images: images.mean((2, 3)), "wide", input_px=256))
    tiles = store.cohort("c").tiles("mean_rgb+wide")
    assert tiles.tiling == f"mean_rgb@{OWN}+wide@256um-256px"
    np.testing.assert_allclose(tiles.vectors[:, :3], tiles.vectors[:, 3:], atol=3e-3)


def test_another_tools_grid_and_the_files_that_do_not_fit(tmp_path):
    store = tilebank.open(tmp_path / "bank", create=True)
    xy = np.array([[10.0, 20], [333, 20], [70, 301]])
    for name in "good", "small", "absent":
        ids = {"cohort": "c", "patient_id": name, "slide_id": name}
        store.add(**ids, model="theirs", vectors=np.eye(3), xy=xy, tile_um=100, tiling="theirs")
    store.add(cohort="c", patient_id="u", slide_id="unplaced", model="theirs", vectors=np.eye(3), tiling="theirs")
    good = make_slide(tmp_path / "slides/good.tif", mpp=2.0)
    make_slide(tmp_path / "slides/small.tif", tiles=(1, 1), mpp=2.0)
    shutil.copy(good, tmp_path / "slides/unplaced.tif")
    wide = stub(lambda images: images.mean((2, 3)), "wide", input_px=256)

    rows = ingest(store, tmp_path / "slides", tiling="theirs", models=["mean_rgb", wide])
    assert states(rows) == {"good": "stored", "small": "failed", "unplaced": "failed"}
    assert "small.tif does not fit the tiles: 2 of 3 lie outside" in rows["small"]["cause"]
    assert "have no positions" in rows["unplaced"]["cause"]
    expected = np.array([reference_tile(good, x, y, 2.0, 100).mean((0, 1)) / 255 for x, y in xy])
    vectors = store.cohort("c").having("mean_rgb").tiles("theirs+mean_rgb+wide").vectors
    np.testing.assert_allclose(vectors, np.hstack([np.eye(3), expected, expected]), atol=3e-3)

    rows = ingest(store, (), tiling="theirs", models="next=mean_rgb")
    assert rows["good"]["state"] == "stored" and "unknown to the store. Give it" in rows["absent"]["cause"]
    make_slide(good, mpp=2.0, seed=1)
    assert (
        "is not the file that good was" in ingest(store, good, tiling="theirs", models="x2=mean_rgb")["good"]["cause"]
    )
    assert not store.bank.snapshot.find(Vectors, model="x2")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"where": "age > 1"}, UsageError, "Name their tiling"),
        ({"tiling": "nope"}, InputError, f"no tiling 'nope'. It has: {OWN}"),
        ({"tiling": OWN, "tile_um": 128}, UsageError, "--tile-um does not go with --tiling"),
        ({"tiling": OWN, "where": "age > 99"}, InputError, "No slide of the tiling"),
        ({"tiling": OWN, "where": "x > 1 or slide_id = 'a'"}, InputError, "cannot name slide_id"),
        ({"tiling": OWN, "where": "x > nope"}, QueryError, "nope"),
    ],
)
def test_refusals(store, options, error, message):
    version = store.bank.snapshot.version
    with pytest.raises(error, match=message):
        store.ingest(cohort="c", models="dear=mean_rgb", **options)
    assert store.refresh().bank.snapshot.version == version


@pytest.mark.usefixtures("resnet")
@pytest.mark.parametrize("tool", ["trident/20x_256px_0px_overlap/features_resnet18", "stamp2/resnet18-49b04e14"])
def test_real_grids_get_the_vectors_of_the_tools_that_made_them(data, tmp_path, tool):
    store = tilebank.open(tmp_path / "bank", create=True)
    slide = data / "slides/CMU-1-Small-Region.svs"
    store.import_features(data / "features" / tool, cohort="c", model="theirs", slides=slide)
    store.ingest(cohort="c", models="resnet18", tiling=store.sql("select tiling from features").item())
    similarity = cosines(*np.hsplit(store.cohort("c").tiles("theirs+resnet18").vectors, 2))
    assert np.median(similarity.diagonal()) > 0.97
    assert (similarity.argmax(1) == np.arange(len(similarity))).mean() > 0.9
