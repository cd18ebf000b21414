"""Checks a documented shell command: it runs small on the CPU, or else its options are parsed."""

import argparse
import os
import re
import runpy
import subprocess
import sys
from contextlib import suppress
from functools import partial
from importlib import metadata
from itertools import takewhile

import pytest
from _source_loader import NAME, ROOT
from doc_pages import read

# What makes a script's command small. These options come last, so they override the page's.
SMALL = {
    "examples/generate.py": "--max-new-tokens 2",
    "examples/finetune_lora.py": "--steps 2",
    "examples/qlora_trainer.py": "--steps 2",
    "examples/torchtitan_moe.py": "--steps 1",
    "examples/expert_parallel.py": "--device cpu",
    "bench/cliffs.py": "--plans",
    "bench/fp8_loss.py": "--device cpu --tiny --steps 2",
    "bench/models.py": "--device cpu --tiny --modes eager --parts prefill --tokens 8 --jobs 1",
    "bench/perplexity.py": "--answer-tokens 2",
    "bench/sanitize.py": "--dry-run --jobs 1 --match router",
    "bench/stress.py": "--device cpu --cases 3 --jobs 1",
}
OWN_PROCESS = {"bench/sanitize.py", "bench/stress.py"}  # they start workers
ONLY_PARSED = {
    "bench/choices.py",  # needs a GPU
    "bench/host_time.py",  # likewise
    "bench/parity.py",  # likewise
    "bench/run.py",  # test_benchmarks.py runs it
    "bench/serve.py",  # needs vLLM and a GPU
    "bench/source_vs_installed.py",  # test_package.py runs it, if the package is installed
    "tools/launch_trace.py",  # test_launches.py makes the same calls
    "tools/sass_hash.py",  # needs a disassembler
}


class _Parsed(BaseException):
    """Ends a program as soon as it has accepted its arguments."""


def _in_process(target, arguments):
    """`target` is a script's path in the checkout, or a module's name."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [target, *arguments])
        try:
            if target.endswith(".py"):
                patch.syspath_prepend((ROOT / target).parent)
                patch.delitem(sys.modules, "_checkout", raising=False)  # it extends sys.path
                runpy.run_path(str(ROOT / target), run_name="__main__")
            else:
                patch.delitem(sys.modules, f"{target}.__main__", raising=False)
                runpy.run_module(target, run_name="__main__")
        except SystemExit as exit:
            assert not exit.code, f"{target} ended with {exit.code}"


def _parse(target, arguments):
    parse_args = argparse.ArgumentParser.parse_args

    def parse_and_stop(*args, **options):
        parse_args(*args, **options)
        raise _Parsed

    with pytest.MonkeyPatch.context() as patch, suppress(_Parsed):
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        _in_process(target, arguments)
        pytest.fail(f"{target} parsed no arguments")


def _python(*arguments):
    local = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=local)
    assert done.returncode == 0, done.stdout + done.stderr


def _script(script, arguments, backend):
    _parse(script, arguments)
    if script in SMALL:
        arguments = [*arguments, *SMALL[script].split()]
        arguments += ["--backend", backend] if script.startswith("bench/") else []
        if script in OWN_PROCESS:
            _python(ROOT / script, *arguments)
        else:
            _in_process(script, arguments)


def _main_program(arguments, backend):
    (_in_process if arguments in ([], ["info"]) else _parse)(NAME, arguments)


def _torchrun(options, script, arguments, backend):
    if "torchtitan" in script:
        pytest.importorskip("torchtitan")
    launch = ROOT / "tests" / "support" / "launch.py", backend, ROOT / script
    options = "--local-addr=127.0.0.1", *options
    _python("-m", "torch.distributed.run", *options, *launch, *arguments, *SMALL[script].split())


def _pip_install(options, project, backend):
    """Nothing is installed: pip stops at --help, once it has read the options before it."""
    section = read(ROOT / "pyproject.toml").partition("[project.optional-dependencies]")[2]
    extras = re.findall(r"^([\w-]+) = ", section.partition("\n[")[0], re.M)
    assert set(re.findall(r"[\w-]+", project)) <= set(extras)
    if options:
        # Importing pip here would break a later import of setuptools, which Inductor needs.
        if not any(metadata.distributions(name="pip")):
            pytest.skip("pip is not installed")
        _python("-m", "pip", "install", *options, "--help")


def _test_suite(backend):
    """The suite cannot run itself, so the README's command must be the one that CI runs."""
    (line,) = (line for line in read(ROOT / "README.md").splitlines() if line.endswith("pytest"))
    assert line in read(ROOT / ".ci" / "run").splitlines()


def _engine(name, backend):
    """tests/engines starts the real ones. All that they need of a command is our entry point."""
    assert f'[project.entry-points."{name}.' in read(ROOT / "pyproject.toml")


def _engine_tests(names, backend):
    """CI runs the script itself."""
    script = read(ROOT / ".ci" / "engines")
    assert all(name in script for name in names)
    assert ".ci/engines" in read(ROOT / ".ci" / "run").splitlines()


def _with_variables(variables, check, backend):
    folders = "cmake", "csrc", "python"
    sources = [f for d in folders for f in (ROOT / d).rglob("*") if f.suffix in (".py", ".cpp")]
    with pytest.MonkeyPatch.context() as patch:
        for name, _, value in (variable.partition("=") for variable in variables):
            assert any(f'"{name}"' in read(file) for file in sources), f"nothing reads {name}"
            patch.setenv(name, value)
        check(backend)


def check_of(words):
    """A function of the back end's name that checks the command, or None for an unknown one."""
    if variables := list(takewhile(lambda word: re.match(r"\w+=", word), words)):
        check = check_of(words[len(variables) :])
        return check and partial(_with_variables, variables, check)
    match words:
        case ["python", "-m", module, *arguments] if module == NAME:
            return partial(_main_program, arguments)
        case ["python", script, *arguments] if script in SMALL or script in ONLY_PARSED:
            return partial(_script, script, arguments)
        case ["torchrun", *rest] if scripts := [word for word in rest if word in SMALL]:
            place = rest.index(scripts[0])
            return partial(_torchrun, rest[:place], rest[place], rest[place + 1 :])
        case ["pip", "install", *options, project] if re.fullmatch(r"\.(\[.*\])?", project):
            return partial(_pip_install, options, project)
        case ["vllm", "serve", *_] | ["sglang", "serve", *_]:
            return partial(_engine, words[0])
        case [".ci/engines", *names]:
            return partial(_engine_tests, names)
        case ["pytest"]:
            return _test_suite
    return None
