import numpy as np


def embeddings(rows, width, classes, *, signal=1.0, decay=1.0, seed=0):
    """Synthetic vectors like an encoder's: off centre, a power-law spectrum, unequal classes, patient effects.

    Returns float16 vectors, class numbers and patient numbers.
    """
    rng = np.random.default_rng(seed)
    shares = np.linspace(1, 3, classes)
    y = rng.choice(classes, rows, p=shares / shares.sum())
    patients = rng.integers(max(10, rows // 200), size=rows)
    scales = np.arange(1, width + 1) ** (-decay / 2)
    centres = rng.standard_normal((classes, width)) * scales / np.linalg.norm(scales) * 1.5 * signal
    latent = rng.standard_normal((rows, width), np.float32)
    latent += centres.astype(np.float32)[y]
    latent += 0.3 * rng.standard_normal((patients.max() + 1, width), np.float32)[patients]
    mixing = np.linalg.qr(rng.standard_normal((width, width)))[0] * (scales / np.sqrt(np.mean(scales**2)))
    return (
        (latent @ mixing.T.astype(np.float32) + rng.standard_normal(width, np.float32)).astype(np.float16),
        y,
        patients,
    )
