"""The protocols as anyone would write them with scikit-learn and torch."""

import gzip

import numpy as np
import torch
from sklearn.decomposition import PCA
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.utils.data import DataLoader, TensorDataset

from tilebank.evaluate.runs.tables import read_csv

STRENGTHS = np.logspace(-8, 4, 15)


def grid_search(cv, **options):
    estimator = LogisticRegression(class_weight="balanced", max_iter=10_000, **options)
    return GridSearchCV(estimator, {"C": STRENGTHS}, cv=cv, scoring="balanced_accuracy", error_score="raise")


def torch_loop(x, y, *, seed=0, steps=12_500, adamw=False, start=None, batches=None, data_loader=True):
    """Returns the trained layer. `start` and `batches` replace its own random draws."""
    torch.manual_seed(seed)
    binary = y.max() == 1
    layer = torch.nn.Linear(x.shape[1], 1 if binary else int(y.max()) + 1)
    if start is not None:
        layer.load_state_dict({"weight": torch.tensor(start[:, :-1]), "bias": torch.tensor(start[:, -1])})
    parameters = layer.parameters()
    optimiser = torch.optim.AdamW(parameters, 3e-4) if adamw else torch.optim.SGD(parameters, 3e-4, momentum=0.9)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    loss = torch.nn.BCEWithLogitsLoss() if binary else torch.nn.CrossEntropyLoss()
    targets = torch.tensor(y).float()[:, None] if binary else torch.tensor(y).long()
    order = {"batch_size": 256, "shuffle": True} if batches is None else {"batch_sampler": batches}
    dataset = TensorDataset(torch.as_tensor(x).float(), targets)
    done = 0
    while True:
        sliced = (dataset[rows] for rows in torch.randperm(len(y)).split(256))
        for vectors, labels in DataLoader(dataset, **order) if data_loader else sliced:
            optimiser.zero_grad()
            loss(layer(vectors), labels).backward()
            optimiser.step()
            if not adamw:
                cosine.step()
            if (done := done + 1) == steps:
                return layer
        if adamw:
            cosine.step()


def layer_predictions(layer, x):
    logits = layer(torch.as_tensor(x).float()).detach().numpy()
    return (logits[:, 0] > 0).astype(int) if logits.shape[1] == 1 else logits.argmax(1)


def ridge_pearson(train_x, train_counts, test_x, test_counts):
    width = min(256, *train_x.shape)
    ridge = Ridge(100 / (width * train_counts.shape[1]), solver="lsqr", fit_intercept=False, max_iter=1000)
    pipeline = make_pipeline(StandardScaler(), PCA(width, random_state=1), ridge)
    predicted = pipeline.fit(train_x.astype(float), np.log1p(train_counts)).predict(test_x.astype(float))
    return np.mean([np.corrcoef(a, b)[0, 1] for a, b in zip(predicted.T, np.log1p(test_counts).T, strict=True)])


def her2st_scores(store, cohort, model, folder, run):
    """Yield (a run's r, a plain pipeline's) for both folds of the first seed, from the counts in the original files."""
    matrix, x, counts = store.cohort(cohort).tiles(model, ["spot"]), {}, {}
    for slide, name in ("BT10737_D2_HE", "B4"), ("5714_HE_BT_C2", "C2"):
        rows = (matrix.frame["slide_id"] == slide).to_numpy()
        with gzip.open(folder / name / f"{name}.tsv.gz", "rt") as file:
            (_, *genes), *lines = (line.rstrip("\n").split("\t") for line in file)
        by_spot = {spot: np.array(values, float) for spot, *values in lines}
        x[slide] = matrix.vectors[rows]
        table = np.stack([by_spot[spot] for spot in matrix.frame["spot"].filter(rows)])
        counts[slide] = dict(zip(genes, table.T, strict=True))
    folds, metrics = (read_csv(run / f"{name}.csv").filter(seed=0) for name in ("folds", "metrics"))
    for fold, ours in metrics["fold", "pearson"].rows():
        train, test = (folds.filter(fold=fold, part=part)["patient_id"].item() for part in ("train", "test"))
        seen = [gene for gene, values in counts[train].items() if gene in counts[test] and (values > 0).mean() >= 0.1]
        genes = sorted(seen, key=lambda gene: -np.log1p(counts[train][gene]).var())[:50]
        train_counts, test_counts = (np.transpose([counts[side][gene] for gene in genes]) for side in (train, test))
        yield ours, ridge_pearson(x[train], train_counts, x[test], test_counts)
