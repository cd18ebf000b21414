"""Builds the checkout's sources and imports the package from them, whatever is installed.

Importing this module does not import the package.
"""

import fcntl
import importlib
import importlib.util
import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

NAME = "grouped_moe_gemm"
ROOT = Path(__file__).resolve().parents[1]
PACKAGE = ROOT / "python" / NAME
MODULE, STAMP = f"_C{sysconfig.get_config_var('EXT_SUFFIX')}", "_C.sha256"

# A script with only this folder on its path can then import the helpers by their plain names.
sys.path.append(str(ROOT / "tests" / "support"))


def source_hash():
    return runpy.run_path(str(ROOT / "cmake" / "source_hash.py"))["source_hash"]()


def build_folder():
    """GMG_BUILD_DIR, or a folder under build/ for this version of Python."""
    default = ROOT / "build" / f"source-{sys.implementation.cache_tag}"
    return Path(os.environ.get("GMG_BUILD_DIR", default)).resolve()


def is_current(folder):
    """Whether `folder` holds a module for this Python that was built from these sources."""
    module, stamp = folder / MODULE, folder / STAMP
    return module.exists() and stamp.exists() and stamp.read_text() == source_hash()


def _run(*command):
    # pip puts cmake and ninja beside the interpreter, which need not be on the PATH.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    subprocess.run(command, check=True, stdout=sys.__stderr__, env=os.environ | {"PATH": path})


def kept_build():
    """The folder in which `pip install` built these sources with these settings, or None."""
    folder = subprocess.check_output([sys.executable, ROOT / "cmake" / "kept_build.py"], text=True)
    return Path(folder) if folder and is_current(Path(folder)) else None


def _compile(folder, portable_from):
    options = [
        "-DCMAKE_BUILD_TYPE=Release",
        f"-DPython_EXECUTABLE={sys.executable}",
        "-DGMG_ALSO_NATIVE=90",  # on any machine, tests ask what an H100 would run
        f"-DGMG_STRICT={os.environ.get('GMG_STRICT', '0')}",
    ]
    if portable_from:
        options.append(f"-DGMG_PORTABLE_FROM={portable_from}")
    cache = folder / "CMakeCache.txt"
    if cache.exists() and f"_CACHEFILE_DIR:INTERNAL={folder}\n" not in cache.read_text():
        options.append("--fresh")  # configured in another place
    _run("cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", *options)
    _run("cmake", "--build", folder, "--parallel", str(len(os.sched_getaffinity(0))))


def build():
    """Returns the folder of an up-to-date build. A current one needs no compiler or network."""
    folder = build_folder()
    if is_current(folder):
        return folder
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not is_current(folder):
            for name in (STAMP, MODULE):  # a running process may have the module mapped
                (folder / name).unlink(missing_ok=True)
            kept = kept_build()
            if kept and (kept / "CMakeFiles" / "hopper.dir").exists():
                for name in (MODULE, STAMP):
                    shutil.copy(kept / name, folder)
            else:
                _compile(folder, portable_from=kept)
    return folder


def _import_from(package, *more_folders):
    loaded = sys.modules.get(NAME)
    if loaded is not None:
        if Path(loaded.__file__).resolve().parent != package:
            raise RuntimeError(
                f"{NAME} is already imported from {loaded.__file__}. Operators register once in a "
                f"process, so load {package} in a process of its own."
            )
        return loaded
    folders = [str(folder) for folder in (package, *more_folders)]
    spec = importlib.util.spec_from_file_location(
        NAME, package / "__init__.py", submodule_search_locations=folders
    )
    module = sys.modules[NAME] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[NAME]
        raise
    return module


def load_source_ops():
    """The package from python/, bound to a build of csrc/."""
    return _import_from(PACKAGE, build())


def load_installed_ops(artifact=None):
    """The installed package, or the one in `artifact`: an unpacked wheel or a `pip --target`."""
    if artifact is None:
        return importlib.import_module(NAME)
    for package in (Path(artifact) / NAME, Path(artifact)):
        if (package / "__init__.py").exists() and (package / STAMP).exists():
            return _import_from(package.resolve())
    raise FileNotFoundError(f"artifact: {artifact} holds no built {NAME} package")


def load_backend(backend, artifact=None):
    return load_source_ops() if backend == "source" else load_installed_ops(artifact)
