"""Gives the scripts in this folder tools/, the tests' loader and helpers, and common options."""

import argparse
import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

import _source_loader as loader

__all__ = ["add_backend_options", "load_backend", "loader"]


def add_backend_options(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    parser.add_argument(
        "--backend",
        choices=["source", "installed"],
        default=default,
        required=default is None,
        help="the checkout's own build, or the installed package",
    )
    parser.add_argument(
        "--artifact",
        type=Path,
        metavar="DIR",
        help="for --backend installed: a folder that holds the package, such as an unpacked wheel",
    )


def load_backend(parser: argparse.ArgumentParser, args: argparse.Namespace) -> Any:
    if args.artifact and args.backend != "installed":
        parser.error("--artifact goes with --backend installed")
    try:
        return loader.load_backend(args.backend, args.artifact)
    except (FileNotFoundError, ModuleNotFoundError) as error:
        parser.error(str(error))
