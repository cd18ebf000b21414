"""Fetches a checkpoint from the Hugging Face Hub."""

import glob
import os
from pathlib import Path
from typing import Any

from ..checkpoints._files import INDEX, SINGLE, read_index
from ..checkpoints._scheme import CONFIG, MODELOPT_CONFIG, read_config

GENERATION_CONFIG = "generation_config.json"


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

    from huggingface_hub import snapshot_download
    from tqdm.auto import tqdm

    class Silent(tqdm):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            kwargs.pop("name", None)
            super().__init__(*args, **kwargs | {"disable": True})

    def fetch(files: set[str], shown: bool) -> Path:
        patterns = sorted(map(glob.escape, files))
        bar = None if shown else Silent
        return Path(snapshot_download(name, allow_patterns=patterns, tqdm_class=bar, **options))

    folder = fetch({CONFIG, MODELOPT_CONFIG, GENERATION_CONFIG, INDEX}, shown=False)
    read_config(folder)
    shards = set(read_index(folder / INDEX).values()) if (folder / INDEX).is_file() else {SINGLE}
    options["revision"] = folder.name  # the same commit, even if the branch has moved since
    return fetch(shards, progress)
