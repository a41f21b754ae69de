"""torch, lancedb and their like take a second each to import, so a command loads only what it needs."""

import subprocess
import sys

from click.shell_completion import ShellComplete

from tilebank.cli import main

SCRIPT = """
import shlex, sys
from tilebank.cli import main
for line in sys.stdin:
    main(shlex.split(line), standalone_mode=False)
    assert not (loaded := set(sys.argv[1:]) & sys.modules.keys()), f"{line.strip()} imported {loaded}"
"""
HEAVY = "torch", "timm", "lancedb", "sklearn", "scipy", "matplotlib", "ray"


def run(lines, *unwanted):
    done = subprocess.run([sys.executable, "-c", SCRIPT, *unwanted], input=lines, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_help_imports_no_library():
    run("--help\ningest --help", *HEAVY, "numpy", "polars", "pyarrow", "lance", "tqdm", "h5py", "PIL")


def test_the_shell_completes_commands_and_paths():
    complete = ShellComplete(main, {}, "tilebank", "_TILEBANK_COMPLETE").get_completions
    assert [item.value for item in complete([], "sta")] == ["status"]
    assert [item.type for words in (["status"], ["train", "s.bank", "--out"]) for item in complete(words, "")] == [
        "file"
    ] * 2


def test_commands_without_a_network_import_nothing_heavy(here):
    lines = """\
        status study.bank
        sql study.bank 'select msi, count(*) from tiles join patients using (cohort, patient_id) group by 1'
        labels study.bank clinical.csv --cohort c
        derive study.bank old 'age > 52' --cohort c
        tag study.bank later
        log study.bank
        diff study.bank paper later
        export study.bank out --model m --format stamp
        share study.bank shared
        pull new.bank shared
        reassign new.bank --cohort c --slide c-000 --patient 001
        remove new.bank --cohort c --slide c-002
        restore new.bank 1
        forget new.bank --cohort c --patient 003 --yes
        gc new.bank
        verify new.bank
        publish new.bank
        similar study.bank --model m --slide c-000
        cluster study.bank --model m --column kind -k 2
        import study.bank exported --cohort d --model n
        encoders
        ingest study.bank slides --cohort e --model mean_rgb --readers 1
        ingest study.bank patches --patches --cohort f --model mean_rgb
        preview study.bank --cohort e --out e.html"""
    run(lines, *HEAVY)
