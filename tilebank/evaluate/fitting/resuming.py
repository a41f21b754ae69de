"""What an earlier command left in a run folder that may serve again."""

from contextlib import suppress

from tilebank.evaluate.runs import folders
from tilebank.evaluate.runs.folders import DamagedRunError, RunRecord
from tilebank.evaluate.runs.training_run import Run, history_name, search_name, weights_name
from tilebank.output.progress import log


def resume(run: Run, record: RunRecord | None) -> None:
    """Give a new run the sound folds of the one that its folder holds. Any other run there is refused."""
    if record and _has_networks(earlier := Run(run.path, record, run.aggregator)):
        run.require_same_as(earlier)
        run.hashes.update(_sound_folds(earlier))


def _has_networks(run: Run) -> bool:
    names = (path.relative_to(run.path).as_posix() for path in run.path.glob("fold-*/weights.safetensors"))
    return any(not folders.is_hashed(run.record) or name in run.hashes for name in names)


def _sound_folds(earlier: Run) -> dict[str, str]:
    """The hashes of the folds' files that may serve again. Outputs that never had a hash are made anew."""
    kept: dict[str, str] = {}
    hashes = earlier.hashes

    def sound(name: str) -> dict[str, str]:
        try:
            return {name: folders.content_hash(earlier.read(name))}
        except DamagedRunError:
            if (earlier.path / name).exists():
                log.warning(f"{earlier.path / name} is damaged, and is made again.")
            return {}

    for fold in earlier.folds:
        trained = {weights_name(fold), *hashes.keys() & {history_name(fold), search_name(fold)}}
        names = {*trained, *(name for name in hashes if name.startswith(f"fold-{fold}/outputs-"))}
        found = {name: digest for each in sorted(names) for name, digest in sound(each).items()}
        if trained <= found.keys():
            with suppress(DamagedRunError):
                if not hashes or earlier.aggregator:
                    earlier.network(fold)
                kept |= found
    return kept
