import h5py
import numpy as np
import polars as pl
import pytest
from PIL import Image

from tests.ingest.patches.sets import stored, write_anndata
from tilebank.errors import InputError, QueryError
from tilebank.store.records import Grid

CENTRES = {"1x1": (300, 80), "2x1": (100, 250), "3x1": (90, 80)}
COLOURS = {"1x1": [200, 0, 0], "2x1": [0, 200, 0], "3x1": [0, 0, 200]}


@pytest.fixture
def section(tmp_path):
    """Three squares, each a little larger than a tile, and counts in another order that lack one spot."""
    pixels = np.full((350, 400, 3), 255, np.uint8)
    for name, (x, y) in CENTRES.items():
        pixels[y - 60 : y + 60, x - 60 : x + 60] = COLOURS[name]
    Image.fromarray(pixels).save(tmp_path / "he.png")
    rows = "".join(f"{name[0]}\t1\t{x}\t{y}\t1\n" for name, (x, y) in CENTRES.items())
    (tmp_path / "A_selection.tsv").write_text(f"x\ty\tpixel_x\tpixel_y\tselected\n{rows}4\t1\t5\t5\t0\n")
    (tmp_path / "A.tsv").write_text("\tTP53\tERBB2\n3x1\t3\t70001\n9x9\t9\t9\n2x1\t2\t0\n")
    return tmp_path


def ingest(store, folder, **options):
    defaults = {"cohort": "st", "models": "mean_rgb", "spots": folder / "A_selection.tsv", "mpp": 1.0}
    return store.ingest_spots(folder / "he.png", **defaults | options).row(0, named=True)


def test_tiles_are_centred_on_spots_and_counts_are_joined_by_name(store, section, caplog):
    assert ingest(store, section)["spots"] == 2 and "1x1" in caplog.text
    expected = [("2x1", COLOURS["2x1"], [0, 2]), ("3x1", COLOURS["3x1"], [70001, 3])]
    assert stored(store)["spot", "colour", "expression"].rows() == expected
    snapshot = store.bank.snapshot
    assert snapshot.read(*snapshot.find(Grid)).tolist() == [[90 - 56, 80 - 56], [100 - 56, 250 - 56]]
    assert ingest(store, section)["encoded"] == 0 and store.version == snapshot.version
    with pytest.raises(InputError, match="other spots or another mpp"):
        ingest(store, section, mpp=0.9)


def test_counts_may_have_a_row_for_each_gene(store, section):
    (section / "A.tsv").write_text("gene\t3x1\t2x1\nTP53\t3\t2\nERBB2\t7\t0\n")
    ingest(store, section, genes=["TP53"])
    assert stored(store)["spot", "expression"].rows() == [("2x1", [2]), ("3x1", [3])]


def test_anndata_gives_centres_and_counts(store, section):
    write_anndata(section / "a.h5ad", list(CENTRES), ["A", "B"], [[1, 0], [0, 2], [3, 4]], list(CENTRES.values()))
    ingest(store, section, spots=section / "a.h5ad")
    assert stored(store)["colour", "expression"].rows() == list(
        zip(COLOURS.values(), [[1, 0], [0, 2], [3, 4]], strict=True)
    )


def test_hest_patches_pair_with_their_counts_by_file_name_and_barcode(store, tmp_path):
    for folder in "patches", "adata":
        (tmp_path / folder).mkdir()
    for number, name in enumerate(["S1", "S2"]):
        with h5py.File(tmp_path / "patches" / f"{name}.h5", "w") as file:
            file["img"] = np.ones((2, 16, 16, 3), np.uint8) * np.uint8([50, 60])[:, None, None, None]
            file["barcode"] = np.array([[f"{name}-T"], [f"{name}-A"]], "S")
        barcodes = [f"{name}-{base}" for base in "ACT"]
        write_anndata(tmp_path / "adata" / f"{name}.h5ad", barcodes, ["G", "H"], np.arange(6).reshape(3, 2) + number)
    (tmp_path / "genes.json").write_text('{"genes": ["H"]}')
    options = {"spots": tmp_path / "adata", "genes": tmp_path / "genes.json"}
    store.ingest_spots(tmp_path / "patches", cohort="hest", models="mean_rgb", **options)
    assert stored(store)["slide_id", "spot", "colour", "expression"].rows() == [
        *(("S1", "S1-A", [60] * 3, [1]), ("S1", "S1-T", [50] * 3, [5])),
        *(("S2", "S2-A", [60] * 3, [2]), ("S2", "S2-T", [50] * 3, [6])),
    ]


@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("A.tsv", "\tTP53\tESR1\n3x1\t1\t1\n3x1\t2\t1\n", "more than once"),
        ("A.tsv", "\tTP53\tESR1\n3x1\tmany\t1\n", "Write a number"),
        ("A.tsv", "\tTP53\tESR1\n3x1\t-1\t1\n", "negative"),
        ("A.tsv", "\tTP53\tESR1\nAAC-1\t1\t1\n", "none of the spots"),
        ("A_selection.tsv", "spot\tx\ty\n3x1\t900\t80\n", "outside the image"),
        ("A_selection.tsv", "spot\tacross\tdown\n3x1\t90\t80\n", "no column 'pixel_x'"),
    ],
)
def test_bad_tables_are_refused(store, section, file, text, message):
    (section / file).write_text(text)
    with pytest.raises(InputError, match=message):
        ingest(store, section)


def test_an_image_without_a_scale_is_not_guessed_at(store, section):
    with pytest.raises(InputError, match="--mpp"):
        ingest(store, section, mpp=None)


def test_one_table_serves_several_images_only_if_it_tells_their_spots_apart(store, section):
    Image.open(section / "he.png").rotate(180).save(section / "other.png")
    options = {"cohort": "st", "models": "mean_rgb", "mpp": 1.0, "counts": section / "A.tsv"}
    with pytest.raises(InputError, match="which spot is whose"):
        store.ingest_spots([section / "he.png", section / "other.png"], spots=section / "A_selection.tsv", **options)
    spots = pl.DataFrame({"slide_id": ["he", "other"], "spot": ["3x1", "3x1"], "x": [90, 90], "y": [80, 80]})
    with pytest.raises(InputError, match="would get the same counts"):
        store.ingest_spots([section / "he.png", section / "other.png"], spots=spots, **options)
    assert not store.bank.refresh().find(Grid)
    spots[1, "spot"] = "2x1"
    store.ingest_spots([section / "he.png", section / "other.png"], spots=spots, **options)
    assert stored(store)["slide_id", "expression"].rows() == [("other", [0, 2]), ("he", [70001, 3])]


def test_a_probe_of_a_gene_and_training_on_spots_say_what_to_use(store, section):
    ingest(store, section)
    with pytest.raises(QueryError, match="--label expression --protocol ridge"):
        store.probe(cohort="st", label="ERBB2", models="mean_rgb", protocol="ridge", out=section / "run")
    with pytest.raises(QueryError, match="tilebank probe"):
        store.train(cohort="st", label="spot_x", model="mean_rgb", out=section / "run")
