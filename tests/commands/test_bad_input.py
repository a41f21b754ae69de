"""A wrong path, name or selection gets a message with its cause, the right exit status, and changes no file."""

import shlex
import socket
from pathlib import Path

import click
import pytest

from tests.ingest.service.tools import LOOPBACK, started
from tilebank.api import Store
from tilebank.cli import main

WORDS = {
    "S": "study.bank",
    "INGEST": "ingest new.bank --cohort c --model mean_rgb",
    "IMPORT": "import new.bank --cohort c --model m",
    "EXPORT": "export study.bank --model m --format stamp",
    "SIMILAR": "similar study.bank --model m --slide c-000",
    "TRAIN": "train study.bank --cohort c --label msi --model m",
    "PROBE": "probe study.bank --cohort c --label msi --model m",
}
# The command line, its exit status, and a part of its message.
CASES = """
status typo | 1 | no store at typo. Check the path
status notes.txt | 1 | no store at notes.txt
status S@typo | 1 | its tags are: paper
status '' | 2 | It is empty
status \udcff.bank | 2 | not UTF-8
log empty | 1 | no store at empty
verify typo | 1 | no store at typo
gc S@paper | 1 | Leave out @paper
gc S --keep-days -1 | 2 | not in the range
backup typo new.bank | 1 | no store at typo
backup S used | 1 | holds other files
backup S notes.txt | 1 | which is a file
backup S study.bank/copy | 1 | a place of its own
backup S@paper new.bank | 2 | Leave out @paper
repair typo --yes | 1 | no store at
repair S --from typo --yes | 1 | no data files in typo
publish S@paper | 1 | read-only
tag S ../x | 2 | cannot name a tag
tag S typo --delete | 1 | its tags are: paper
tag S@1 paper | 1 | Choose another name
diff S paper typo | 1 | its tags are: paper
restore S 99 | 1 | Its newest version is
forget S --cohort typo --patient 000 --yes | 1 | It has: c
forget S --cohort c --patient 0 --yes | 1 | Ids are text
forget S --cohort c --patient 000 | 1 | pass --yes
remove S --cohort c | 2 | Name what to remove
remove S --cohort c --slide typo | 1 | no slide typo
remove S --label typo | 1 | age, msi
remove S --model m --model n | 2 | It takes one value
remove S --cohort '' --model m | 2 | It is empty
reassign S --cohort c --slide c-000 --slide typo --patient p | 1 | no slide typo
derive S old --cohort c | 2 | Give either
derive S old 'typo > 1' --cohort c | 1 | no column typo
derive S age 1 --cohort c | 1 | Choose another name
derive S = 1 --cohort c | 1 | Use one with a letter
sql S 'selec 1' | 1 | not valid
sql S 'select * from typo' | 1 | The tables: patients
sql S 'select typo from slides' --out notes.txt | 1 | no column typo
sql S 'drop table slides' | 1 | read-only
sql S 'select 1' -o typo/out.csv | 1 | a folder that exists
sql S 'select 1' -o used | 2 | is a directory
labels typo clinical.csv --cohort c | 1 | labels --ahead
labels new.bank typo.csv --cohort c --ahead | 1 | typo.csv is not a file
labels new.bank spots.csv --cohort c --ahead | 1 | Name it with --id-column
labels new.bank clinical.csv --cohort a+b --ahead | 1 | + is for pooling
labels used clinical.csv --cohort c --ahead | 1 | Give a new folder
labels S junk/a.xlsx --cohort c | 1 | Save it again
labels S junk/a.parquet --cohort c | 1 | Save it again
labels S clinical.csv --cohort c --column typo | 1 | Its columns are patient, grade
labels S clinical.csv --cohort c --sheet typo | 2 | Leave out --sheet
INGEST | 2 | Missing argument
INGEST '' | 2 | Missing argument
INGEST typo | 1 | typo does not exist
INGEST empty | 1 | Give slide files
INGEST slides --model typo | 1 | `tilebank encoders` lists them
INGEST slides --slide-table clinical.csv | 1 | A slide table needs
INGEST slides --shard 4/4 | 2 | Give I/N
INGEST slides --overlap 2 | 2 | --overlap
INGEST slides --mpp nan | 2 | --mpp cannot be nan
INGEST slides --device typo | 1 | no device 'typo'
INGEST slides --tile-table clinical.csv | 2 | needs --patches
ingest notes.txt/new.bank slides --cohort c --model mean_rgb | 1 | Check the path
ingest S slides --cohort c --model m=mean_rgb | 1 | another recipe
ingest S slides --cohort c --model age=mean_rgb | 1 | is a label
INGEST typo --patches | 1 | typo does not exist
INGEST empty --patches | 1 | no patches in empty
INGEST junk/a.zip --patches | 1 | copy it again
INGEST patches --patches --pattern '(' | 2 | not a regular expression
INGEST patches --patches --pattern typo | 1 | names like tumour/a.png
INGEST patches --patches --tile-table clinical.csv | 1 | no column 'path'
INGEST patches --patches --device typo | 1 | no device 'typo'
INGEST patches --patches --watch | 2 | does not go with --patches
ingest new.bank patches --patches --cohort a+b --model mean_rgb | 1 | + is for pooling
INGEST typo --spots spots.csv | 1 | typo does not exist
INGEST slides --spots typo.csv | 1 | Check the path after --spots
INGEST slides --spots clinical.csv | 1 | no column 'pixel_x'
INGEST slides --spots spots.csv --counts typo.csv | 1 | Check the path after --counts
INGEST slides --spots spots.csv --genes typo.txt | 1 | typo.txt does not exist
IMPORT typo | 1 | typo does not exist
IMPORT empty | 1 | Give .h5
IMPORT junk/a.h5 | 1 | Copy it again
IMPORT exported --encoder typo | 1 | The files name m
IMPORT exported --slides typo | 1 | typo does not exist
import S exported --cohort c --model x | 2 | a fixed column
import S exported --cohort c --model m | 1 | Use another --model
import S exported --cohort c --model age | 1 | is a label
pull new.bank typo | 1 | no store at typo
pull new.bank S --cohort typo | 1 | It has: c
pull new.bank S --rename c | 2 | OLD=NEW
pull new.bank S --rename m=x | 2 | fixed column
pull used S | 1 | Give a new folder
share S used --pseudonym-key key | 1 | Give a new folder
share S study.bank/inner | 1 | inside the store
share S out --label typo --pseudonym-key key | 1 | msi, age
share S out --where false | 1 | nothing was shared
share S out --where '' | 2 | It is empty
share S out --where 'age > 55' --where true | 2 | It takes one value
EXPORT used | 1 | not empty (notes.txt)
EXPORT notes.txt | 1 | notes.txt: Not a directory
EXPORT out --cohort typo | 1 | It has: c
EXPORT out --where false | 1 | Check its conditions
EXPORT out --tiling typo | 1 | m has 256um
EXPORT out --patients 99 | 1 | Ask for 1 to 8
EXPORT out --stratify msi | 2 | --patients
export S out --model m --format clam | 1 | Give it with --mpp
cluster S --model typo --column kind | 1 | typo
cluster S --model m --column age | 1 | already a patient label
annotate S typo --cohort c | 1 | neither a file nor a folder
annotate S clinical.csv --cohort c | 1 | needs the columns slide_id, x and y
annotate S clinical.csv --cohort c --column age | 1 | already a patient label
preview S --cohort typo --out out.html | 1 | It has: c
preview S --cohort c --out notes.txt | 2 | End it in .html
similar S --model m | 2 | Give either
similar S --model m --slide typo | 1 | Those that have are
similar S --model m --image notes.txt | 1 | Give a PNG or JPEG
SIMILAR --at 1 | 2 | It must be X,Y
SIMILAR --at 9e9,0 | 1 | The nearest is at
SIMILAR --where false | 1 | The selection has no slides
SIMILAR --sheet notes.txt | 2 | .png or .jpg
train S --cohort c --label typo --model m --out out | 1 | msi, age
train S --cohort c --label msi --model typo --out out | 1 | It has: m
TRAIN --out out --cohort d | 2 | It takes one value
TRAIN --out out --where false | 1 | Check the selection
TRAIN --out out --test typo | 1 | It has: c
TRAIN --out out --positive typo | 1 | MSI, MSS
TRAIN --out out --folds 99 | 1 | 99 folds of 8 patients
TRAIN --out out --epochs 0 | 2 | not in the range
TRAIN --out used | 1 | Give a new or empty folder
TRAIN --out run --folds 3 | 1 | holds another run
predict used S --cohort c | 1 | no run folder
predict run S | 2 | with --cohort
predict run S --cohort c --mpp 1 | 2 | does not go with --cohort
predict run S --cohort typo | 1 | It has: c
predict run S --cohort c --where false --out notes.txt | 1 | Check the selection
predict run S --cohort c --out run/predictions.csv | 1 | Give another file
predict run S --cohort c --out out.xlsx | 2 | CSV
heatmap typo S --slide c-000 --out out | 1 | no run folder
heatmap S --slide c-000 --out out | 2 | or a tile column with --column
heatmap S --slide c-000 --column msi --out out | 1 | is no tile column
heatmap run S --slide typo --out out | 1 | slide 'typo'
heatmap run S --slide c-000 --cohort typo --out out | 1 | It has: c
heatmap run S --slide c-000 --out notes.txt | 1 | notes.txt
heatmap run S --slide c-000 --out out --slide-file typo.tif | 1 | Check the path
probe S --cohort c --label typo --model m --out out | 1 | msi, age
PROBE --out out --where false | 1 | Check the selection
PROBE --out out --split typo.csv | 1 | typo.csv is not a file
PROBE --out out --positive typo | 1 | --positive
PROBE --out out --steps 3 | 2 | Leave it out
PROBE --out run | 1 | Give another --out
benchmark S typo.toml --out out | 1 | The examples are
benchmark S notes.txt --out out | 1 | not TOML
benchmark S study.toml --out used | 1 | Give a new or empty folder
benchmark S study.toml --out out --model typo | 1 | typo
benchmark S study.toml --out out --shard x | 2 | Give I/N
benchmark new.bank study.toml --out out --downloads typo | 1 | Give --downloads
benchmark new.bank study.toml --out out --downloads empty | 1 | empty
report used | 1 | no run folder
report run --store typo | 1 | no store at typo
encoders --fetch typo | 1 | no encoder 'typo'
explore typo | 1 | no store at typo
explore S --run used | 1 | no run folder
explore S@paper --edit | 1 | Leave out @paper
explore S --port 65536 | 2 | not in the range
demo used | 1 | Give the demo a new folder
demo new --slides typo | 2 | does not exist
"""
ROWS = [line.split(" | ") for line in CASES.strip().splitlines()]
COMMANDS = main.list_commands(click.Context(main))


def words(line):
    return shlex.split(" ".join(WORDS.get(word, word) for word in line.replace("S@", "study.bank@").split(" ")))


def files():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize(("line", "status", "cause"), ROWS, ids=[ascii(row[0])[1:-1] for row in ROWS])
def test_it_is_refused_with_its_cause_and_changes_nothing(here, cli, line, status, cause):
    before = files()
    result = cli(*words(line), status=int(status))
    assert cause in result.stderr.partition("Error: ")[2] and not result.stdout
    assert files() == before


def test_a_ray_address_where_nobody_answers_is_refused_and_leaves_no_store(here):
    pytest.importorskip("ray")
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        with started("new.bank", "slides", "--ray", f"127.0.0.1:{held.getsockname()[1]}", **LOOPBACK) as process:
            said = process.communicate(timeout=120)[1]
    assert process.returncode == 1 and "No Ray cluster answers" in said and not Path("new.bank").exists()


def test_no_command_is_left_out():
    assert {words(line)[0] for line, *_ in ROWS} == set(COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_a_command_has_an_example_help_for_each_option_and_a_method_of_its_name(name):
    command = main.get_command(click.Context(main), name)
    assert f"$ tilebank {name}" in command.help
    assert all(option.help for option in command.params if isinstance(option, click.Option))
    assert name in ("demo", "encoders", "report") or callable(getattr(Store, name.replace("import", "import_features")))
