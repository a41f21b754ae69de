"""Every code block of the manual runs as written, alone, in a copy of one synthetic workspace and with no network."""

import configparser
import re
import shlex
import shutil
import socket
import subprocess
import tomllib
from contextlib import chdir
from itertools import takewhile
from pathlib import Path

import click
import numpy as np
import pytest
from sklearn.cluster import Birch

import tilebank
from tests.manual import ROOT, blocks
from tests.workspace import furnish, shrink_networks
from tilebank.cli import main
from tilebank.models import catalogue, own_classes
from tilebank.models.tile import loaders

# A command with one of these needs more than a test has, so it is only parsed. So is a systemd unit.
OUT_OF_REACH = {
    "srun ": "SLURM",
    "--ray ": "a cluster",
    "s3://": "a bucket",
    "--downloads ": "public data sets",
    " timm:": "the hub",
    " hf:": "the hub",
    "tilebank explore": "a Ctrl-C; tests/explore runs it",
    "tilebank demo": "a minute; `make test-wheel` runs it",
}
# An example that brings vectors in starts without a store.
FILLS_A_STORE = r"tilebank (ingest|import) |create=True"
BLOCKS = [block for block in blocks() if block.language != "text"]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    def no_network(host, *_, **__):
        pytest.fail(f"An example tried to reach {host}.")

    with pytest.MonkeyPatch.context() as patch, chdir(folder := tmp_path_factory.mktemp("workspace")):
        patch.setenv("TILEBANK_CPUS", "1")  # so that studies run in this process
        patch.setattr(socket, "getaddrinfo", no_network)
        shrink_networks(patch)
        furnish()
        yield folder


@pytest.mark.parametrize("block", BLOCKS, ids=str)
def test_example(block, workspace, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    named = {path.name for path in workspace.iterdir() if path.name in block.text} - {"study.bank"}
    for name in named if re.search(FILLS_A_STORE, block.text) else {*named, "study.bank"}:
        (shutil.copytree if (workspace / name).is_dir() else shutil.copy)(workspace / name, name)
    for output in re.findall(r"""(?:--out |out=")(runs/[\w-]+)""", block.text):
        shutil.rmtree(output, ignore_errors=True)
    if "my_networks:" in block.text:
        Path("my_networks.py").write_text(next(each.text for each in BLOCKS if "class NearTheCentre" in each.text))
    assert block.language in RUNNERS, f"Start the block with ``` and one of: {', '.join(RUNNERS)}, text."
    RUNNERS[block.language](block.text, cli)


def test_every_command_has_an_example():
    shown = {name for block in BLOCKS for name in re.findall(r"\btilebank ([a-z]+)", block.text)}
    assert set(main.list_commands(click.Context(main))) <= shown


def run_console(text, cli):
    run_shell("\n".join(re.findall(r"^\$ (.*)", text.replace("\\\n", ""), re.MULTILINE)), cli)


def run_shell(text, cli):
    """tilebank's commands run in this process. Those that install, or change the shell, are checked for their names."""
    assert text.strip() and subprocess.run(["bash", "-n"], input=text, text=True).returncode == 0
    for line in text.replace("\\\n", "").replace("$SLURM_ARRAY_TASK_ID", "0").splitlines():
        match shlex.split(line.removeprefix("srun "), comments=True):
            case ["tilebank", *words]:
                arguments = list(takewhile(lambda word: word not in (">", "|"), words))
                if any(sign in line for sign in OUT_OF_REACH):
                    parse(arguments)
                elif ">" in words:
                    Path(words[-1]).write_text(cli(*arguments).stdout)
                else:
                    cli(*arguments)
            case ["make", target, *_]:
                assert f"\n{target}:" in (ROOT / "Makefile").read_text()
            case ["pip", "install", *words]:
                extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
                assert set(re.findall(r"\[(\w+)\]", " ".join(words))) <= extras.keys()


def parse(arguments):
    root = click.Context(main)
    main.get_command(root, arguments[0]).make_context(arguments[0], arguments[1:], root)


def run_unit(text, cli):
    unit = configparser.ConfigParser()
    unit.read_string(text.replace("\\\n", ""))
    parse(shlex.split(unit["Service"]["ExecStart"])[1:])


def run_sql(text, cli):
    assert len(tilebank.open("study.bank").sql(text))


def run_toml(text, cli):
    fields = tomllib.loads(text)
    Path("example.toml").write_text(text)
    if "task" in fields:
        cli("benchmark", "study.bank", "example.toml", "--out", "results", "--dry-run")
    elif "project" in fields:
        assert list(fields["project"]["entry-points"]) in ([catalogue.ENTRY_POINTS], [own_classes.ENTRY_POINTS])
    else:  # an encoder, whose weights are not public
        encoder = catalogue.resolve("example.toml")
        assert loaders.create_timm(encoder).num_features == encoder.dim


def run_python(text, cli):
    """The names that an example leaves to the reader have these values."""
    random = np.random.default_rng(0)
    names = {
        "tilebank": tilebank,
        "network": lambda vectors, mask: vectors[mask].mean(),
        "probe": Birch(n_clusters=None),
    }
    names |= {"labels": np.arange(12) % 2, "scores_a": random.random(12), "scores_b": random.random(12)}
    names |= {"list_of_arrays": list(random.random((12, 5, 8), np.float32)), "class_numbers": names["labels"]}
    names |= {"train_indices": np.arange(8), "validation_indices": np.arange(8, 10), "test_indices": np.arange(10, 12)}
    if Path("study.bank").exists():
        names |= {"store": (store := tilebank.open("study.bank")), "cohort": store.cohort("tcga")}
    exec(text, names)


RUNNERS = {
    "console": run_console,
    "sh": run_shell,
    "bash": run_shell,
    "ini": run_unit,
    "python": run_python,
    "sql": run_sql,
    "toml": run_toml,
}
