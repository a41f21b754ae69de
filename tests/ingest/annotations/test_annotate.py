"""`annotate` against shapely, for each kind of file."""

import json
import shutil
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest
import shapely
import tifffile
from PIL import Image
from shapely import LineString, MultiPoint, Polygon, box

import tilebank
from tests.ingest.annotations.drawn import add_slides, feature, lattice, shares, tiles_of, write_geojson
from tests.store.makers import data_files
from tilebank.errors import InputError
from tilebank.store.outlines.outlines import Outlines

RING = box(50, 50, 750, 650).difference(box(300, 250, 520, 430))


def close(values, expected):
    np.testing.assert_allclose(values.to_numpy(), expected, atol=1e-6)


@pytest.mark.parametrize("seed", range(6))
def test_shares_are_exact_on_any_tiles(seed):
    random = np.random.default_rng(seed)
    corners = random.uniform(-100, 700, (30, 2))
    shape = shapely.make_valid(
        Polygon(corners.round(-2) if seed % 2 else corners), method="structure", keep_collapsed=False
    )
    scattered = random.uniform(0, 600, (300, 2))
    for xy, tile_um in ((lattice(100), 100), (lattice(70, 33.3), 70), (scattered, 41.5)):
        found = Outlines({"a": shape}).shares(xy, tile_um)["a"]
        np.testing.assert_allclose(found, shares(shape, xy, tile_um, mpp=1), atol=1e-6)


def test_geojson_of_every_shape(store, tmp_path, cli):
    add_slides(store, "abc")
    bow = Polygon([(800, 0), (1200, 400), (1200, 0), (800, 400)])
    lobes = Polygon([(800, 0), (1000, 200), (800, 400)]) | Polygon([(1200, 0), (1000, 200), (1200, 400)])
    islands = shapely.MultiPolygon([box(800, 600, 900, 800), box(1000, 600, 1200, 800)])
    write_geojson(
        tmp_path / "in" / "a.svs.geojson",
        *(feature(RING, "Tumor"), feature(box(0, 0, 400, 200), "Tumor"), feature(bow, "Immune cells")),
        *(
            feature(islands),
            feature(box(600, 200, 800, 600), "Necrosis"),
            feature(LineString([(0, 0), (9, 9)]), "Rule"),
        ),
        *(
            feature(MultiPoint([(10, 10), (20, 20), (200, 0)]), "Mitosis"),
            feature(box(0, 600, 200, 800), "Tumor", "cell"),
        ),
    )
    write_geojson(tmp_path / "in" / "b_annotations.geojson", tumor=box(0, 0, 200, 100))
    write_geojson(tmp_path / "in" / "a_2.geojson", tumor=RING)  # of a slide that is not stored
    before = store.version
    printed = cli("annotate", store.bank.location, tmp_path / "in", "--cohort", "c")
    assert store.refresh().version == before + 1 and "b,100um,tumor,1" in printed.stdout and "a_2" in printed.stderr
    a, b, c = (tiles_of(store, name) for name in "abc")
    close(a["region_tumor"], shares(RING | box(0, 0, 400, 200)))
    close(a["region_immune_cells"], shares(lobes))
    close(a["region_unclassified"], shares(islands))
    assert a["region_mitosis_points"].to_list() == [2, 1, *[0] * 22] and "region_rule" not in a.columns
    assert a["region"].to_list()[6:12] == ["tumor", "tumor", "tumor", "Necrosis", "Immune cells", "Immune cells"]
    assert b["region"].to_list() == ["tumor", *[None] * 23] and b["region_necrosis"].to_list() == [0] * 24
    assert c["region"].null_count() == c["region_tumor"].null_count() == 24


def test_slides_annotated_apart_agree_on_their_classes_and_later_tilings_follow(store, tmp_path):
    add_slides(store, "ab")
    store.annotate(write_geojson(tmp_path / "a.geojson", tumor=RING, fat=box(0, 0, 900, 800)), cohort="c")
    assert tiles_of(store)["region"][6 + 1] == "fat" and tiles_of(store)["region"][6 * 2] == "fat"
    store.derive("rich", "region_tumor > 0.7", cohort="c")
    store.annotate(write_geojson(tmp_path / "b.geojson", stroma=RING), cohort="c")
    assert tiles_of(store)["region_stroma"].to_list() == tiles_of(store, "b")["region_tumor"].to_list() == [0] * 24
    version = store.version
    store.annotate(tmp_path / "b.geojson", cohort="c")
    assert store.version == version

    store.annotate(write_geojson(tmp_path / "a.geojson", tumor=box(0, 0, 500, 800)), cohort="c")
    assert "region_fat" not in tiles_of(store).columns and tiles_of(store)["rich"].to_list() == [1, 1, 0, 0, 0, 0] * 4
    add_slides(store, "ab", tile_um=40, model="fine")
    store.remove(model="m")
    close(tiles_of(store, "b")["region_stroma"], shares(RING, tile_um=40))
    assert set(tiles_of(store, "b")["region_tumor"]) == {0}


def test_the_smaller_of_two_nested_classes_wins(store, tmp_path):
    add_slides(store, "a")
    store.annotate(write_geojson(tmp_path / "a.json", all=box(0, 0, 1200, 800), core=box(0, 0, 200, 200)), cohort="c")
    assert tiles_of(store)["region"].to_list() == ["core", *["all"] * 23]


def test_qupath_counts_from_the_scanned_area_and_other_tools_do_not(store, tmp_path):
    add_slides(store, "ab", details={"bounds_origin": [200, 400]})
    write_geojson(tmp_path / "in" / "a.geojson", feature(box(0, 0, 300, 300)))
    write_geojson(tmp_path / "in" / "b.geojson", feature(box(0, 0, 300, 300)) | {"properties": {"tissue_id": 0}})
    store.annotate(tmp_path / "in", cohort="c")
    close(tiles_of(store)["region_unclassified"], shares(box(200, 400, 500, 700)))
    close(tiles_of(store, "b")["region_unclassified"], shares(box(0, 0, 300, 300)))


def test_aperio_holes_islands_and_ellipses(store, tmp_path):
    def region(kind, corners, negative=0):
        vertices = "".join(f'<Vertex X="{x},0" Y="{y}"/>' for x, y in corners)
        return f'<Region Type="{kind}" NegativeROA="{negative}"><Vertices>{vertices}</Vertices></Region>'

    square = [(0, 0), (600, 0), (600, 600), (0, 600)]
    tumor = region(0, square) + region(1, [(100, 100), (500, 500)], 1) + region(1, [(250, 250), (350, 350)])
    fat = region(2, [(700, 100), (1100, 700)]) + region(4, [(0, 0), (900, 700)])
    layers = (
        f'<Annotation Name="{n}"><Regions>{r}</Regions></Annotation>' for n, r in (("tumor", tumor), ("fat", fat))
    )
    (tmp_path / "a.xml").write_text(f'<Annotations MicronsPerPixel="0.499">{"".join(layers)}</Annotations>')
    add_slides(store, "a").annotate(tmp_path / "a.xml", cohort="c")
    close(tiles_of(store)["region_tumor"], shares(Polygon(square) - box(100, 100, 500, 500) | box(250, 250, 350, 350)))
    ellipse = shapely.affinity.scale(shapely.Point(900, 400).buffer(1, 256), 200, 300)
    np.testing.assert_allclose(tiles_of(store)["region_fat"], shares(ellipse), atol=1e-4)


@pytest.mark.parametrize("kind", ["grey.png", "palette.png", "colour.png", "tiled.tif"])
def test_masks_at_any_scale(store, tmp_path, kind):
    values = np.random.default_rng(0).integers(0, 3, (14, 21), np.uint8).repeat(3, 0).repeat(3, 1)
    path, names = tmp_path / f"a_mask.{kind[-3:]}", {"1": "tumor", "2": "fat"}
    if kind == "tiled.tif":
        tifffile.imwrite(path, values, tile=(16, 16), compression="zlib")
    elif kind == "colour.png":
        Image.fromarray(np.uint8([[255] * 3, [255, 0, 0], [0, 128, 0]])[values]).save(path)
        names = {"ff0000": "tumor", "008000": "fat"}
    else:
        Image.fromarray(values).convert("P" if kind == "palette.png" else "L").save(path)
    add_slides(store, "a").annotate(path, cohort="c", rename=names)
    by_tile = values.repeat(2, 0).repeat(2, 1).reshape(4, 21, 6, 21)
    close(tiles_of(store)["region_tumor"], (by_tile == 1).mean((1, 3)).ravel())
    close(tiles_of(store)["region_fat"], (by_tile == 2).mean((1, 3)).ravel())


def test_tables_of_classes_of_spots_and_of_numbers(store, tmp_path):
    add_slides(store, "ab", xy=lattice(100, 50))
    (tmp_path / "t.csv").write_text("My tiles\n\nSlide_ID;X;Y;Class\na.svs;0;0;tumor\na.svs;50,2;0;fat\n")
    (tmp_path / "b_labeled_coordinates.tsv").write_text("x\ty\tpixel_x\tpixel_y\tlabel\n9\t26\t200.3\t100\tfat\n")
    store.annotate([tmp_path / "t.csv", tmp_path / "b_labeled_coordinates.tsv"], cohort="c")
    assert (
        tiles_of(store)["region"].to_list()[:3] == ["tumor", "fat", None] and tiles_of(store)["region_fat"].sum() == 1
    )
    assert tiles_of(store, "b", "region = 'fat'").select("x", "y").rows() == [(50, 0)]
    (tmp_path / "n.csv").write_text("slide_id,x,y,score\nb,0,50,0.25\n")
    store.annotate(tmp_path / "n.csv", cohort="c")
    assert tiles_of(store, "b", "score = 0.25").select("x", "y").rows() == [(0, 50)]
    add_slides(store, "a", tile_um=200, model="coarse")
    assert tiles_of(store, "a", "tiling = '200um'")["region_fat"].to_list() == [0.25, 0, 0, 0, 0, 0]


def test_bad_files_are_refused_by_name_and_nothing_is_stored(store, tmp_path):
    add_slides(store, ["good", "out", "mm", "nan", "cut", "entity", "scan", "shape", "photo", "px", "twice"])
    add_slides(store, ["um"], xy=lattice()[lattice()[:, 0] >= 300])
    add_slides(store, ["bare"], mpp=None)
    folder = tmp_path / "in"
    shapes = {"good": RING, "out": box(0, 0, 2400, 900), "mm": box(0.1, 0.1, 0.5, 0.3), "um": box(310, 10, 590, 390)}
    for name, shape in (shapes | dict.fromkeys(["bare", "nobody", "twice", "twice_roi"], RING)).items():
        write_geojson(folder / f"{name}.geojson", tumor=shape)
    (folder / "nan.geojson").write_text('{"type": "Point", "coordinates": [NaN, 1]}')
    (folder / "cut.geojson").write_text((folder / "good.geojson").read_text()[:90])
    (folder / "entity.xml").write_text('<!DOCTYPE a [<!ENTITY b "c">]><Annotations>&b;</Annotations>')
    (folder / "scan.xml").write_text('<Annotations MicronsPerPixel="0.25"/>')
    (folder / "px.csv").write_text("slide_id,x,y,class\npx,1000,600,tumor\n")
    Image.new("L", (60, 60), 1).save(folder / "shape.png")
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (40, 60), np.uint8)).save(folder / "photo.png")
    version, files = store.version, data_files(store)
    with pytest.raises(InputError) as refusal:
        store.annotate(sorted(folder.iterdir()), cohort="c")
    causes = {line.partition(":")[0].rpartition("/")[2]: line for line in str(refusal.value).splitlines()[1:]}
    expected = {"out.geojson": "lies outside", "mm.geojson": "its unit", "um.geojson": "--mpp 1", "px.csv": "no tile"}
    expected |= {"bare.geojson": "no known mpp", "nobody.geojson": "no slide of this name", "nan.geojson": "finite"}
    expected |= {"cut.geojson": "not sound", "entity.xml": "DOCTYPE", "scan.xml": "drawn at 0.25"}
    expected |= {"shape.png": "not the shape", "photo.png": "no mask", "twice_roi.geojson": "twice too"}
    assert causes.keys() == expected.keys() and not [name for name in causes if expected[name] not in causes[name]]
    with pytest.raises(InputError, match="share the column region_cd3_"):
        store.annotate(write_geojson(tmp_path / "good.json", **{"CD3+": RING, "CD3-": RING}), cohort="c")
    assert (store.version, data_files(store)) == (version, files)
    store.annotate(folder / "um.geojson", cohort="c", mpp=1)
    assert set(tiles_of(store, "um")["region"]) == {"tumor"}


def test_real_files(store, data, tmp_path):
    xy = lattice(256, size_um=(7000, 13_000))
    add_slides(store, ["CMU-1", "qupath05"], 256, xy, mpp=0.499, width=46_000, height=32_914)
    asap, qupath = data / "annotations" / "CMU-1_classification.xml", data / "annotations" / "qupath05.geojson"
    store.annotate([asap, qupath], cohort="c")
    drawn = [
        shapely.make_valid(Polygon([(float(c.get("X")), float(c.get("Y"))) for c in each.iter("Coordinate")]))
        for each in ElementTree.parse(asap).iterfind(".//Annotation[@PartOfGroup='malignant']")
    ]
    close(tiles_of(store, "CMU-1")["region_malignant"], shares(shapely.union_all(drawn), xy, 256, 0.499))
    drawn = [shapely.geometry.shape(each["geometry"]) for each in json.loads(qupath.read_text())["features"]]
    close(tiles_of(store, "qupath05")["region_unclassified"], shares(shapely.union_all(drawn), xy, 256, 0.499))

    table = shutil.copy(data / "spatial" / "her2st" / "labels_other_sections" / "B1_labeled_coordinates.tsv", tmp_path)
    spots = pl.read_csv(table, separator="\t").drop_nulls("pixel_x")
    add_slides(store, ["B1"], 112, spots["pixel_x", "pixel_y"].to_numpy() * 0.69 - 56, cohort="her2st", mpp=0.69)
    counts = store.annotate(table, cohort="her2st")
    assert dict(counts["class", "tiles"].rows()) == dict(spots["label"].value_counts().rows())


def test_a_file_that_tells_its_unit_is_not_taken_for_pixels(store, tmp_path):
    add_slides(store, "a")
    in_um, path = feature(box(0, 0, 200, 100), "tumor"), tmp_path / "a.geojson"
    for measured in {"Area µm^2": 20_000}, [{"name": "Area µm^2", "value": 20_000}]:
        write_geojson(path, in_um | {"properties": in_um["properties"] | {"measurements": measured}})
        with pytest.raises(InputError, match=r"a\.geojson: It was drawn at 1 µm a pixel"):
            store.annotate(path, cohort="c")
    path.write_text(json.dumps({"type": "FeatureCollection", "metadata": {"units": "microns"}, "features": [in_um]}))
    store.annotate(path, cohort="c")
    assert tiles_of(store)["region_tumor"].to_list() == [1, 1, *[0] * 22]
    write_geojson(path, in_um | {"properties": in_um["properties"] | {"measurements": {"Area µm^2": 5000}}})
    store.annotate(path, cohort="c")
    assert tiles_of(store)["region_tumor"].to_list() == [0.5, *[0] * 23]


def test_two_that_annotate_at_once_leave_every_slide_with_every_class(store, tmp_path, monkeypatch):
    add_slides(store, "ab")
    rival, commit = tilebank.open(store.bank.location), store.bank.commit

    def after_the_rival(change, action):
        rival.annotate(write_geojson(tmp_path / "b.geojson", stroma=RING), cohort="c")
        return commit(change, action)

    monkeypatch.setattr(store.bank, "commit", after_the_rival)
    store.annotate(write_geojson(tmp_path / "a.geojson", tumor=RING), cohort="c")
    assert tiles_of(store)["region_stroma"].to_list() == tiles_of(store, "b")["region_tumor"].to_list() == [0] * 24
