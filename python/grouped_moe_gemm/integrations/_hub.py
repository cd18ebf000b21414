"""Fetches a checkpoint from the Hugging Face Hub."""

import glob
import os
from pathlib import Path
from typing import Any

from ..checkpoints._files import INDEX, SINGLE, read_index
from ..checkpoints._scheme import CONFIG, MODELOPT_CONFIG, read_config

GENERATION_CONFIG = "generation_config.json"


def _missing_weights(folder: Path) -> set[str]:
    indexed = (folder / INDEX).is_file() and not (folder / SINGLE).is_file()
    shards = set(read_index(folder / INDEX).shards.values()) if indexed else {SINGLE}
    return {shard for shard in shards if not (folder / shard).is_file()}


def local_folder(name_or_folder: str | os.PathLike[str], progress: bool, **options: Any) -> Path:
    """Only the files that loading reads are fetched, and the weights only for a known scheme."""
    if Path(name_or_folder).is_dir():
        return Path(name_or_folder)
    name = os.fspath(name_or_folder)
    on_disk = Path(name).exists() or name.startswith((".", "/", "~")) or name.count("/") > 1
    if on_disk or not isinstance(name_or_folder, str):
        raise FileNotFoundError(
            f"name_or_folder: must be a folder or a model's name on the Hub; got {name!r}"
        )

    from huggingface_hub import snapshot_download, try_to_load_from_cache
    from tqdm.auto import tqdm

    class Silent(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs.pop("name", None)
            super().__init__(*args, **kwargs | {"disable": True})

    def fetch(files: set[str], shown: bool) -> Path:
        patterns = sorted(map(glob.escape, files))
        bar = None if shown else Silent
        return Path(snapshot_download(name, allow_patterns=patterns, tqdm_class=bar, **options))

    try:
        folder = fetch({CONFIG, MODELOPT_CONFIG, GENERATION_CONFIG, INDEX}, shown=False)
    except Exception:  # the errors of an unreachable Hub are those of its current HTTP client
        # Without the Hub, snapshot_download wants the repository's listing, or files that
        # transformers' loader never fetches. A cached model has all that we need.
        cached = try_to_load_from_cache(name, CONFIG, options["cache_dir"], options["revision"])
        if not isinstance(cached, str) or _missing_weights(Path(cached).parent):
            raise
        return Path(cached).parent
    read_config(folder)
    options["revision"] = folder.name  # the same commit, even if the branch has moved since
    return fetch(shards, progress) if (shards := _missing_weights(folder)) else folder
