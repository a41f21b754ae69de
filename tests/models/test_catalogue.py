"""Naming encoders, bringing one's own, and getting weights."""

import dataclasses
import hashlib
import json
import pickle
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.models.makers import encode, normalised, randomised, small, tiles
from tilebank.errors import EncoderError
from tilebank.models import Encoder, catalogue, weights
from tilebank.models.catalogue import builtin, resolve, resolve_all
from tilebank.models.tile.loaders import create_timm
from tilebank.models.tile.runner import Runner

DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def server():
    """A loopback server that answers every request with `status` and `body`."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            served.requests += 1
            self.send_response(served.status)
            self.send_header("Content-Length", str(len(served.body) + served.withheld))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(served.body)

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as served:
        served.status, served.body, served.withheld, served.requests = 200, b"", 0, 0
        served.url = f"http://127.0.0.1:{served.server_port}"
        threading.Thread(target=served.serve_forever, args=(0.01,), daemon=True).start()
        yield served
        served.shutdown()


@pytest.mark.parametrize(
    ("spec", "name", "origin"),
    [("H-optimus-0", "h_optimus_0", "h_optimus_0"), ("My.UNI=uni", "my_uni", "uni")],
)
def test_a_spec_gives_the_stored_name(spec, name, origin):
    assert (resolve(spec).name, resolve(spec).origin) == (name, origin)


def test_specs_are_sorted_into_tile_and_slide_encoders_once_each():
    encoders, slide_encoders = pickle.loads(pickle.dumps(resolve_all(["uni", "mean_pool:a+b", "UNI", "p=prism:c+d"])))
    assert [encoder.name for encoder in encoders] == ["uni"]
    assert [(each.name, each.reads) for each in slide_encoders] == [("mean_pool_a_b", ["a", "b"]), ("p", ["c", "d"])]


@pytest.mark.parametrize(
    ("specs", "message"),
    [
        (["virchov2"], "Did you mean virchow2"),
        (["uni+conch"], "its own --model"),
        (["a=uni", "a=conch"], "Two encoders would be stored as a"),
        (["x=uni"], "column of the tiles table"),
        (["uni:conch"], "Only a slide encoder"),
        (["timm:no_such_net"], "timm has no pretrained model"),
        (["absent.toml"], "Cannot read the encoder record"),
    ],
)
def test_a_wrong_spec_says_what_to_do(specs, message):
    with pytest.raises(EncoderError, match=message):
        resolve_all(specs)


def test_the_listing_has_every_encoder_and_knows_whose_weights_are_here(cli, tmp_path):
    (tmp_path / "weights" / "kaiko_vitl14").mkdir(parents=True)
    (tmp_path / "weights" / "kaiko_vitl14" / "vitl14.pth").touch()
    rows = {row["name"]: row for row in json.loads(cli("encoders", "--json").stdout)}
    assert rows.keys() == builtin().keys()
    assert (rows["kaiko_vitl14"]["here"], rows["kaiko_vits8"]["here"], rows["virchow2"]["gated"]) == (True, False, True)
    assert (rows["conch"]["dim"], rows["kaiko_vits8"]["mean"]) == (512, [0.5, 0.5, 0.5])
    assert len(cli("encoders").stdout.splitlines()) == 1 + len(rows)


def test_the_manual_lists_each_encoder_with_its_gating_licence_and_check():
    table = (DOCS / "encoders.md").read_text().split("\n## The catalogue")[1]
    rows = [line.strip("| ").split(" | ") for line in table.splitlines() if line.startswith("| `")]
    listed = {name: (licence, checked) for names, licence, checked in rows for name in names.split(", ")}
    assert listed == {
        f"`{name}`" + r"\*" * encoder.gated: (encoder.licence, encoder.checked) for name, encoder in builtin().items()
    }


@pytest.mark.parametrize(
    ("name", "parameters", "dim"),
    [("panakeia", 21_665_664, 384), ("atlas", 630_764_800, 1280), ("rudolfv", 303_230_976, 1024)],
)
def test_the_manuals_records_for_unreleased_models_run(name, parameters, dim, tmp_path):
    text = (DOCS / "encoders.md").read_text().split(f"# {name}.toml")[1].split("```")[0].split("\n\n")[0]
    (tmp_path / f"{name}.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    encoder = resolve(tmp_path / f"{name}.toml")
    assert (sum(tensor.numel() for tensor in create_timm(encoder).parameters()), encoder.dim) == (parameters, dim)
    encoder = dataclasses.replace(encoder, arguments={**encoder.arguments, "depth": 1})
    model, batch = randomised(create_timm(encoder)), tiles(1)
    torch.save(model.state_dict(), tmp_path / f"{name}.pth")
    vectors = encode(encoder, batch, device="cpu")[name]
    np.testing.assert_allclose(vectors, model(normalised(batch, encoder)), atol=3e-3)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('architecture = "resnet18"\nweights = "a.pth"\ninput_px = 224', "'mean' and 'std'"),
        ('base = "uni"\nwieghts = "a.pth"', "wieghts"),
        ('base = "uni"\nmean = [180, 140, 170]', "mean needs three numbers from 0 to 1"),
        ('base = "uni"\nstatistics = "tcga"', "unknown statistics"),
        ('base = "uni"\nweights = "a.pth"', "are not at .*a.pth"),
        ('architecture = "resnet18"\nstatistics = "half"\ninput_px = 224', "names no weights"),
        ("base = uni", "Cannot read"),
    ],
)
def test_a_wrong_record_says_what_to_correct(text, message, tmp_path):
    (tmp_path / "mine.toml").write_text(text)
    with pytest.raises(EncoderError, match=message):
        Runner([resolve(tmp_path / "mine.toml")])


def test_an_installed_package_adds_an_encoder(tmp_path, monkeypatch):
    (tmp_path / "lab-1.dist-info").mkdir()
    (tmp_path / "lab-1.dist-info" / "METADATA").write_text("Name: lab\nVersion: 1\n")
    (tmp_path / "lab-1.dist-info" / "entry_points.txt").write_text("[tilebank.encoders]\nlab-net = lab_net:NET\n")
    (tmp_path / "lab_net.py").write_text("from tests.models.makers import stub\nNET = stub(lambda x: x.amax((2, 3)))")
    monkeypatch.syspath_prepend(tmp_path)
    assert catalogue.describe()[-1]["name"] == "lab_net"
    assert encode(resolve("lab-net"), np.full((1, 4, 4, 3), 255, np.uint8))["lab_net"].tolist() == [[1, 1, 1]]


def test_a_module_built_in_python_takes_its_weights_from_a_file(tmp_path):
    trained = torch.nn.Conv2d(3, 5, 4)
    torch.save(trained.state_dict(), tmp_path / "conv.pt")
    fields = {"mean": (0, 0, 0), "std": (1, 1, 1), "input_px": 16}
    encoder = Encoder(name="conv", build=lambda: torch.nn.Conv2d(3, 5, 4), weights=tmp_path / "conv.pt", **fields)
    expected = trained(normalised(tiles(2, 16), encoder)).mean((2, 3)).detach()
    np.testing.assert_allclose(encode(encoder, tiles(2, 16))["conv"], expected, atol=1e-3)


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_a_checkpoint_that_is_cut_wrapped_or_holds_code_is_refused(tmp_path):
    encoder, model = small("uni", tmp_path)
    path = Path(encoder.weights)
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(EncoderError, match="damaged"):
        Runner([encoder])
    torch.save({"teacher": model.state_dict(), "epoch": 3}, path)
    with pytest.raises(EncoderError, match=r"Set `entry` .*teacher"):
        Runner([encoder])
    torch.save({"pos_embed": Trap(tmp_path / "ran")}, path)
    with pytest.raises(EncoderError, match="more than tensors"):
        Runner([encoder])
    assert not (tmp_path / "ran").exists()


def test_a_download_is_kept_only_if_it_is_whole_and_is_then_used_offline(server, waits):
    server.body = b"weights"
    encoder = dataclasses.replace(resolve("dinobloom_s"), weights=f"{server.url}/")
    with pytest.raises(EncoderError, match="SHA-256 differs"):
        weights.fetch(encoder)
    server.withheld = 5
    with pytest.raises(EncoderError, match="cut short"):
        weights.fetch(dataclasses.replace(encoder, sha256=""))
    assert waits == [1, 2, 4, 8]
    assert not [path for path in weights.folder(encoder).rglob("*") if path.is_file()]
    server.withheld, encoder = 0, dataclasses.replace(encoder, sha256=hashlib.sha256(b"weights").hexdigest())
    assert catalogue.fetch([encoder])["dinobloom_s"].read_bytes() == b"weights"
    server.requests = 0
    weights.check([encoder])
    assert weights.fetch(encoder).is_file()
    assert server.requests == 0


def test_a_record_whose_address_changes_gets_the_new_weights_in_their_own_format(server, tmp_path):
    for version in range(2):
        encoder, model = small("dino_vits16", tmp_path, seed=version)
        server.body = Path(encoder.weights).read_bytes()
        encoder = dataclasses.replace(encoder, weights=f"{server.url}/v{version}/tuned.pth?download=1")
        assert torch.equal(weights.read(encoder)["cls_token"], model.cls_token)


OWN_CODE = """
import pathlib, torch, transformers
pathlib.Path({ran!r}).touch()

class Config(transformers.PretrainedConfig):
    model_type = "lab"

class Net(transformers.PreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.gain = torch.nn.Parameter(torch.ones(1))
        self.post_init()

    def forward(self, pixel_values):
        return {{"last_hidden_state": pixel_values * self.gain}}
"""


def test_a_models_own_code_runs_only_when_pinned_and_trusted(tmp_path, monkeypatch):
    from safetensors.torch import save_file

    folder, ran = tmp_path / "lab", tmp_path / "ran"
    folder.mkdir()
    (folder / "net.py").write_text(OWN_CODE.format(ran=str(ran)))
    code = {"AutoModel": "net.Net", "AutoConfig": "net.Config"}
    (folder / "config.json").write_text(json.dumps({"model_type": "lab", "auto_map": code}))
    (folder / "preprocessor_config.json").write_text(json.dumps({"size": 8, "do_normalize": False}))
    save_file({"gain": torch.tensor([3.0])}, folder / "model.safetensors")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    encoder = resolve(f"hf:{folder}")
    for record, message in [
        (encoder, "set TILEBANK_TRUST_CODE="),
        (dataclasses.replace(encoder, weights="hf:lab/net", revision="main"), "pin the commit"),
        (dataclasses.replace(encoder, weights="hf:lab/net", revision="a" * 40), f"TRUST_CODE=lab/net@{'a' * 40}"),
    ]:
        with pytest.raises(EncoderError, match=message):
            Runner([record])
    assert not ran.exists()
    monkeypatch.setenv("TILEBANK_TRUST_CODE", encoder.weights)
    assert encode(encoder, np.full((1, 8, 8, 3), 255, np.uint8))["lab"].tolist() == [[3, 3, 3]]
