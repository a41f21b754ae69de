"""Every command at the paper's scale.

A synthetic store in the shape of the benchmark paper's: 13 cohorts, 6,818 patients, 9,528 slides and 19 models at their
real widths, in 190,000 files. A slide has only 6 tiles, so these rows show what slides, patients and files cost, and
the other sections what tiles cost. Each command is one whole process, start-up included, run once and in this order,
with its peak memory. The result is how much longer it takes than on a tenth of each cohort. The goal is at most 10x,
or 2x where the job is the same, such as one slide.
"""

import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import polars as pl

from benchmarks.harness import SCRATCH, Figure
from benchmarks.paper_store import paper_store
from tilebank.demo.synthetic import draw_tissue, write_slide
from tilebank.evaluate.study.spec import example

SLIDE, TASK = "dachs-00001-DX1", "--cohort tcga_crc --label msistatus --model virchow2"
# Row: command. Later commands use what earlier ones wrote.
COMMANDS = {
    "`status`": "status s",
    "`log`": "log s",
    "`sql`: patients by label": "sql s 'select cohort, msistatus, count(*) from patients group by 1, 2'",
    "`sql`: each slide's mean": "sql s 'select slide_id, mean_vector(uni) from tiles group by 1' -o means.parquet",
    "`similar --exact`: every slide": f"similar s --model uni --slide {SLIDE} --exact",
    "`verify`: every file": "verify s",
    "`benchmark --dry-run`: the paper's whole study": "benchmark s paper.toml --out whole --dry-run",
    "`train`: ABMIL, 5 folds of 2 epochs": f"train s {TASK} --test dachs --aggregator abmil --epochs 2 --out run",
    "`predict`: the largest cohort": "predict run s --cohort dachs --out dachs.csv",
    "`heatmap`: 1 slide": f"heatmap run s --slide {SLIDE} --out maps",
    "`report`: that run": "report run",
    "`probe`: logistic, 5 folds": f"probe s {TASK} --seeds 1 --out probe",
    "`share`: a cohort, 2 models": "share s share --cohort tcga_crc --model uni --model conch",
    "`pull`: that share": "pull partner share",
    "`export`: a cohort, 1 model": "export s stamp --model uni --format stamp --cohort tcga_crc",
    "`publish`: the whole table": "publish s",
    "`import`: that export": "import s stamp --cohort copy --model uni_copy",
    "`labels`: the largest cohort": "labels s table.csv --cohort dachs",
    "`derive`: the largest cohort": "derive s old 'age > 70' --cohort dachs",
    "`ingest`: 1 slide, of a new model": "ingest s slide.tiff --cohort new --model mean_rgb",
    "`preview`: 1 slide": "preview s --cohort new --out new.html",
    "`tag`": "tag s paper",
    "`reassign`: 1 slide": f"reassign s --cohort dachs --slide {SLIDE} --patient 00002",
    "`diff`: across those changes": "diff s built paper",
    "`remove`: a model of every slide": "remove s --model plip",
    "`restore`: to before that": "restore s paper",
    "`forget`: a patient, from every version": "forget s --cohort dachs --patient 00003 --yes",
    "`gc`": "gc s --keep-days 0",
}
SAME_JOB = ("log", "heatmap", "ingest", "preview", "tag", "reassign")
# A process counts its parent's memory in its peak, so a small one stands between.
METER = """
import resource, subprocess, sys, time
start = time.perf_counter()
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3)
"""


def prepare(folder, divisor):
    """A copy of the store to change, which shares its immutable files, and the commands' other inputs."""
    built = paper_store(divisor)
    shutil.copytree(built, folder / "s", ignore=shutil.ignore_patterns("files"))
    subprocess.run(["cp", "-al", built / "files", folder / "s"], check=True)
    patients = range(round(2448 / divisor))
    columns = {f"marker_{n}": [patient % (n + 2) for patient in patients] for n in range(20)}
    pl.DataFrame({"patient_id": [f"{n:05}" for n in patients], **columns}).write_csv(folder / "table.csv")
    write_slide(folder / "slide.tiff", draw_tissue(2048, 2048), 1.0)
    whole = example("benchmark-paper").replace("# z_cutoff =", "z_cutoff = 0.5")
    (folder / "paper.toml").write_text(whole := whole.replace("fewest_cases = 10", f"fewest_cases = {10 // divisor}"))
    short = whole.replace('["transformer", "abmil"]', '["abmil"]').replace("[75, 150, 300]", "[]")
    (folder / "short.toml").write_text("folds = 2\n" + short.replace('preset = "stamp"', "epochs = 2"))


def timed(folder, command):
    """Seconds, and the peak memory of its largest process in MB."""
    arguments = [sys.executable, "-c", METER, sys.executable, "-m", "tilebank", *shlex.split(command)]
    done = subprocess.run(arguments, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"tilebank {command}: {done.stderr[-2000:]}")
    return tuple(map(float, done.stdout.split()))


def study(folder):
    """The models with the strongest and the weakest planted signal."""
    seconds, memory = timed(folder, "benchmark s short.toml --out short --model conch --model plip")
    [means] = pl.read_csv(folder / "short/report/tables/means.csv").filter(Over="all tasks").to_dicts()
    return Figure(
        f"`benchmark`: {means['Tasks']} tasks x 2 models, ABMIL, 2 folds of 2 epochs, and the report",
        f"{seconds:.0f} s, {memory:,.0f} MB a process",
        result=f"mean AUROC {means['conch']:.2f} and {means['plip']:.2f}",
        goal="the stronger signal wins",
        met=means["conch"] > means["plip"],
    )


def run():
    with TemporaryDirectory(dir=SCRATCH) as full, TemporaryDirectory(dir=SCRATCH) as tenth:
        folders = Path(full), Path(tenth)
        for folder, divisor in zip(folders, (1, 10), strict=True):
            prepare(folder, divisor)
        for work, command in COMMANDS.items():
            (seconds, memory), (less, least) = (timed(folder, command) for folder in folders)
            most, growth = 2 if command.split()[0] in SAME_JOB else 10, seconds / less
            shown = f"{seconds:.1f} s, {memory:,.0f} MB", f"a tenth: {less:.1f} s, {least:,.0f} MB"
            yield Figure(work, *shown, f"{growth:.1f}x", f"{most}x", growth <= most)
        yield study(folders[0])
