import dataclasses
import json
import re
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from tests.models.makers import randomised
from tilebank.errors import ConflictError, EncoderError
from tilebank.ingest.service.slide_encoders import check_inputs, encode_slides
from tilebank.models import recipes
from tilebank.models.catalogue import resolve
from tilebank.models.slide import networks
from tilebank.models.slide.networks import NETWORKS, DilatedLayer, attend
from tilebank.models.slide.runner import SlideRunner, require_inputs
from tilebank.store.bank import Bank
from tilebank.store.records import Grid, Vectors

# From this project's names for the tensors to the published files', and what else those hold.
CHIEF = [("^hidden", "attention_net.0"), (r"score\.([ab])", r"score.\1.0"), (r"^score\.", "attention_net.3.attention_")]
LAYOUTS = {
    "gigapath_slide": (
        [
            (r"(\w+_proj|inner_attn_ln)", r"self_attn.\1"),
            (r"(fc\d|ffn_layernorm)", r"ffn.\1"),
            ("^layer", "encoder.layer"),
            ("^proj", "patch_embed.proj"),
        ],
        [],
    ),
    "madeleine": (
        [
            (r"\.([ab])\.", r".attention_\1.0."),
            (r"\.c\.", ".attention_c."),
            ("^(pre_attn|attn)", r"wsi_embedders.\1"),
            ("^", "module."),
        ],
        ["module.token_projector.weight"],
    ),
    "prism": (
        [
            (r"^cross\.(\d)\.(?!ff)", r"cross.\1.xattn."),
            (r"^cross\.(\d)", r"perceiver.layers.\1.xattn"),
            (r"^blocks\.(\d)\.(?!ff)", r"blocks.\1.mhsa."),
            ("^blocks", "perceiver.layers.0.tf"),
            ("^latents", "perceiver.latents"),
            ("^", "image_resampler."),
        ],
        ["temperature", "text_decoder.model.bias", "image_resampler.perceiver.layers.7.xattn.ff.norm.bias"],
    ),
    "chief": (CHIEF, ["organ_embedding", "classifiers.weight", "att_head.fc1.bias"]),
    "eagle": (CHIEF, []),
    "titan": (
        [("^blocks", "blocks.modules_list"), ("^", "vision_encoder.")],
        ["vision_encoder.proj", "text_encoder.x"],
    ),
}
SMALL = {
    "gigapath_slide": {"width": 64, "depth": 1},
    "prism": {"width": 16, "depth": 2},
    "titan": {"embed_dim": 48, "depth": 1, "attentional_pool": "parallel"},
}


def small(name, folder):
    path, arguments = folder / f"{name}.pth", SMALL.get(name, {})
    encoder = dataclasses.replace(resolve(f"{name}@{path}"), dim=None, arguments=arguments)
    network, (rules, others) = randomised(NETWORKS[encoder.loader](**arguments)), LAYOUTS[name]
    state = network.state_dict()
    for pattern, replacement in rules:
        state = {re.sub(pattern, replacement, key): tensor for key, tensor in state.items()}
    state |= {key: torch.zeros(1) for key in others}
    torch.save({"model": state} if name == "gigapath_slide" else state, path)
    (folder / "config.json").write_text(json.dumps({"vision_config": {}}))
    return encoder, network


def add(store, slide_id, model, dim, rows=40, recipe=None, seed=0, shift=0):
    vectors = np.random.default_rng([seed, dim]).normal(size=(rows, dim)).astype(np.float16)
    xy = np.array([(row % 7 + shift, row // 7) for row in range(rows)]) * 256.0
    ids = {"cohort": "c", "patient_id": slide_id, "slide_id": slide_id}
    store.add(**ids, model=model, vectors=vectors, xy=xy, tile_um=256, recipe=recipe)
    return torch.tensor(vectors).float(), torch.tensor(xy / 256).float()


@pytest.fixture
def bank(store, tmp_path):
    return Bank(tmp_path / "study.bank")


def stored(bank, slide_id):
    snapshot = bank.refresh()
    layouts = {grid.grid: grid.layout for grid in snapshot.find(Grid)}
    return {r.model: (snapshot.read(r), layouts[r.grid], r) for r in snapshot.find(Vectors, slide_id=slide_id)}


@pytest.mark.parametrize(("loader", "millions"), [("longnet", 86), ("madeleine", 5), ("titan", 48)])
def test_a_slide_network_has_its_size(loader, millions):
    with torch.device("meta"):
        network = NETWORKS[loader](**{"attentional_pool": "parallel"} if loader == "titan" else {})
    assert round(sum(tensor.numel() for tensor in network.parameters()) / 1e6) == millions


@pytest.mark.parametrize(
    ("name", "rows", "layout"),
    [
        ("gigapath_slide", 40, "tiles"),
        ("madeleine", 40, "tiles"),
        ("prism", 512, "unplaced"),
        ("chief", 40, "tiles"),
        ("eagle", 0, None),
        ("titan", 0, None),
    ],
)
def test_a_slide_encoder_runs_once_from_stored_tiles(name, rows, layout, store, bank, tmp_path):
    encoder, network = small(name, tmp_path)
    with store.batch():
        inputs = [add(store, "s", m, resolve(m.removesuffix("_mean")).dim, seed=len(m)) for m in encoder.reads]
    assert encode_slides(bank, [encoder], cohort="c", device="cpu") == {}
    vector, tiles = network(torch.cat([vectors for vectors, _ in inputs], 1), inputs[0][1])
    models, version = stored(bank, "s"), bank.snapshot.version
    np.testing.assert_allclose(models[name][0], vector[None], rtol=2e-3, atol=1e-3)
    assert models[name][1] == "slide"
    assert models[name][2].provenance["recommended_tile_um"] == encoder.tile_um
    assert (f"{name}_tiles" in models) == bool(rows)
    if rows:
        np.testing.assert_allclose(models[f"{name}_tiles"][0], tiles, rtol=2e-3, atol=1e-3)
        assert models[f"{name}_tiles"][1] == layout
        store.refresh()
        assert len(store.cohort("c").bags(f"{name}_tiles", size=None)[0].vectors) == rows
    encode_slides(bank, [encoder], cohort="c")
    assert bank.refresh().version == version


def test_mean_pooling_reports_the_slides_that_it_cannot_pool(store, bank):
    with store.batch():
        a, b = add(store, "whole", "a", 4)[0], add(store, "whole", "b", 2)[0]
        add(store, "lacks_b", "a", 4)
        add(store, "apart", "a", 4)
        add(store, "apart", "b", 2, shift=1)
    failures = encode_slides(bank, [resolve("pooled=mean_pool:a+b")], cohort="c")
    assert ("needs its a+b vectors" in failures["lacks_b"], "different places" in failures["apart"]) == (True, True)
    np.testing.assert_allclose(stored(bank, "whole")["pooled"][0][0], torch.cat([a, b], 1).mean(0), atol=1e-3)
    with pytest.raises(ConflictError, match="another recipe"):
        encode_slides(bank, [resolve("pooled=mean_pool:a")], cohort="c")


def test_a_slide_vector_follows_tile_vectors_that_were_replaced(store, bank):
    for value in (1, 2):
        ids = {"cohort": "c", "patient_id": "p", "slide_id": "s"}
        store.add(**ids, model="a", vectors=np.full((3, 2), value, "f2"), replace=True)
        assert encode_slides(bank, [resolve("pooled=mean_pool:a")], cohort="c") == {}
        assert stored(bank, "s")["pooled"][0].tolist() == [[value, value]]


def recipe_of(name, pooling="class token"):
    return recipes.declared(resolve(name)) | {"pooling": pooling}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("prism", "Add --model virchow --mean-token"),
        ("prism:v1", "Name a stored model for each"),
        ("prism:v1+v1", "in its pooling"),
        ("prism:v2+v2", "in its arguments"),
        ("gigapath_slide:optimus", "in its architecture"),
        ("madeleine:v1", "in its width"),
        ("mean_pool", "mean_pool:MODEL"),
    ],
)
def test_a_wrong_tile_encoder_is_refused(spec, message, store, bank):
    with store.batch():
        for model, name in {"v1": "virchow", "v2": "virchow2", "optimus": "h_optimus_0"}.items():
            add(store, "s", model, resolve(name).dim, rows=1, recipe=recipe_of(name))
    with pytest.raises(EncoderError, match=message):
        check_inputs(bank.refresh(), [resolve(spec)], {})


def test_chief_refuses_the_other_ctranspath(tmp_path):
    encoder = dataclasses.replace(small("chief", tmp_path)[0], reads=["ctranspath"])
    with pytest.raises(EncoderError, match="chief_ctranspath"):
        SlideRunner(encoder, {"ctranspath": (768, recipe_of("ctranspath") | {"weights": "xxh128:0"})})


def test_the_features_of_eagles_authors_give_their_codes_vectors(data, cli, tmp_path):
    import h5py

    network, path, bank = small("eagle", tmp_path)[1], tmp_path / "eagle.pth", tmp_path / "crc.bank"
    published, others = data / "features" / "stamp1", tmp_path / "virchow2"
    others.mkdir()
    chief, eagle = {}, {}
    for file in published.glob("*.h5"):
        with h5py.File(file) as theirs, h5py.File(others / file.name, "w") as drawn:
            feats = torch.tensor(theirs["feats"][:]).float()
            drawn["feats"] = second = np.random.default_rng(0).normal(size=(len(feats), 1280)).astype(np.float16)
            drawn["coords"], drawn["augmented"] = theirs["coords"][:], theirs["augmented"][:]
            drawn.attrs["extractor"] = "STAMP-extract-001_01-10-2023_virchow2"
        hidden, gate = network.hidden(feats).relu(), network.score
        attention = gate.c(gate.a(hidden).tanh() * gate.b(hidden).sigmoid())[:, 0]
        chief[file.stem] = attention.softmax(0) @ feats
        eagle[file.stem] = second[attention.argsort()[-25:]].mean(0, dtype=np.float32)
    for model, folder in {"ctranspath": published, "virchow2": others}.items():
        cli("import", bank, folder, "--cohort", "crc", "--model", model, "--tile-um", 448)
    advice = cli("ingest", bank, "--cohort", "crc", "--model", f"chief@{path}", status=1).stderr
    assert "--model chief=chief:ctranspath" in advice
    cli("ingest", bank, "--cohort", "crc", "--model", f"eagle@{path}", "--model", f"chief:ctranspath@{path}")
    assert len(eagle) == 2
    for slide_id in eagle:
        models = stored(Bank(bank), slide_id)
        np.testing.assert_allclose(models["eagle"][0][0], eagle[slide_id], atol=1e-3)
        np.testing.assert_allclose(models["chief_on_ctranspath"][0][0], chief[slide_id], atol=1e-3)
        assert models["eagle"][2].provenance["recommended_tile_um"] == 448


@pytest.mark.parametrize(("name", "before"), [("eagle", "chief_ctranspath+virchow2"), ("madeleine", "conch")])
def test_a_slide_encoder_that_0_2_0_ran_on_imports_goes_on_and_does_not_mix(name, before, store, bank, tmp_path):
    encoder = small(name, tmp_path)[0]
    continued = dataclasses.replace(encoder, reads=resolve(f"{name}={name}:{before}").reads)
    with store.batch():
        for model in continued.reads:
            add(store, "old", model, resolve(model).dim)
    with pytest.raises(EncoderError, match=re.escape(f"--model {name}={name}:{before}")):
        check_inputs(bank.refresh(), [encoder], {})
    assert encode_slides(bank, [continued], cohort="c") == {}
    assert bank.refresh().models[name].recipe["tiles"] == [{}] * len(continued.reads)  # as 0.2.0 writes it
    with store.batch():
        for model in encoder.reads:
            add(store, "new", model, resolve(model).dim)
    with pytest.raises(ConflictError, match="another recipe"):
        encode_slides(bank, [encoder], cohort="c")


@pytest.mark.parametrize(
    ("spec", "made_by", "refusal"),
    [
        ("madeleine", {"conch_224": "conch_224"}, None),
        ("madeleine:conch", {"conch": "conch_224"}, None),
        ("madeleine:conch", {"conch": "conch_any_size"}, None),
        ("madeleine:conch", {"conch": "conch"}, "in its input_px"),
        ("madeleine:plip", {"plip": None}, "in its encoder"),
        ("prism:virchow+virchow", {"virchow": None}, "in its pooling"),
        ("eagle", {"ctranspath": "ctranspath", "virchow2": "virchow2"}, None),
        ("eagle:chief_ctranspath+virchow2", {"chief_ctranspath": "chief_ctranspath", "virchow2": "virchow2"}, None),
        ("eagle:ctranspath+virchow", {"ctranspath": None, "virchow": None}, "in its encoder"),
        ("eagle:ctranspath+chief_ctranspath", {"ctranspath": None, "chief_ctranspath": None}, "in its width"),
    ],
)
def test_a_slide_encoder_takes_what_its_authors_give_it(spec, made_by, refusal):
    models = {name: (resolve(name).dim, recipe_of(maker) if maker else {}) for name, maker in made_by.items()}
    with pytest.raises(EncoderError, match=refusal) if refusal else nullcontext():
        require_inputs(resolve(spec), models)


def test_prism_takes_an_import_that_joins_class_and_mean_token(tmp_path):
    encoder = dataclasses.replace(small("prism", tmp_path)[0], reads=["theirs"])
    assert [output.name for output in SlideRunner(encoder, {"theirs": (2560, {})}).outputs] == ["prism", "prism_tiles"]


def test_attention_in_chunks_equals_torchs(monkeypatch):
    monkeypatch.setattr(networks, "SCORES_AT_ONCE", 500)
    q, k, v, bias = *torch.randn(3, 2, 50, 8), torch.randn(50, 50)
    values, totals = attend(q, k, v, lambda rows: bias[rows])
    torch.testing.assert_close(values, torch.nn.functional.scaled_dot_product_attention(q, k, v, bias))
    torch.testing.assert_close(totals[..., 0], (q @ k.mT / 8**0.5 + bias).logsumexp(-1))


def test_dilated_attention_is_one_softmax_over_every_branchs_keys(monkeypatch):
    branches, tokens = ((4, 1), (8, 2), (16, 4)), 32
    monkeypatch.setattr(DilatedLayer, "BRANCHES", branches)
    layer, x, mixed = randomised(DilatedLayer(32)), torch.randn(tokens, 32), []
    layer.inner_attn_ln.register_forward_pre_hook(lambda _, inputs: mixed.append(inputs[0]))
    layer(x)
    normed = layer.self_attn_layer_norm(x)
    q, k, v = (
        linear(normed).view(tokens, 16, 2).transpose(0, 1) for linear in (layer.q_proj, layer.k_proj, layer.v_proj)
    )
    head, i, j = torch.meshgrid(torch.arange(16), torch.arange(tokens), torch.arange(tokens), indexing="ij")
    times = sum(
        (i // segment == j // segment) & (i % ratio == head // (16 // ratio)) & (i % ratio == j % ratio)
        for segment, ratio in branches
    )
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, times.log())
    torch.testing.assert_close(mixed[0], expected.transpose(0, 1).flatten(1))
