"""Packs a build with the libraries that it needs, to run from any folder. Usage: bundle.py BUILD ARCHIVE"""

import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from importlib.metadata import version
from pathlib import Path

from licences import copy_licences, package_of

ROOT = Path(__file__).parents[1]
PROGRAMS = ("convoy", "worker", "test-conformance", "train-cuda", "measure-gpu")
OF_THE_HOST = re.compile(
    r"ld-linux|lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\+\+|cuda|cudart|cublas|cublasLt|nccl)\.so"
)
PYTHONS = ("3.10", "3.11", "3.12", "3.13", "3.14")
SEARCH_PATH = "$ORIGIN/../lib:$ORIGIN/../../lib:/usr/local/cuda/lib64"
GPU_CHECK = """#!/bin/sh
cd "$(dirname "$0")" && CONVOY_BUILD=. exec python3 -m tests.gpu.check "$@"
"""


def output(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout


def private_name(name: str) -> str:
    """So that a host program which has loaded its own OpenSSL, say, does not get the two mixed up."""
    return name if name.startswith("libconvoy") else name.replace(".so", "-for-convoy.so", 1)


def add_binaries(build: Path, bundle: Path) -> None:
    ours = [build / "lib/libconvoy.so.0", *build.glob("lib/libconvoy-*.so")]
    ours += [build / "bin" / name for name in PROGRAMS if (build / "bin" / name).exists()]
    found = dict(re.findall(r"(\S+) => (/\S+)", output("ldd", *ours)))
    needed = {name: Path(path) for name, path in found.items() if not OF_THE_HOST.match(name)}
    places = {bundle / "lib" / private_name(name): path for name, path in needed.items()}
    places |= {bundle / path.parent.name / path.name: path for path in ours}
    renames = [word for name in needed for word in ("--replace-needed", name, private_name(name))]
    packages = set()
    for place, path in places.items():
        output("strip", "--strip-unneeded", "-o", place, path)
        output("patchelf", *renames, place)
        output("patchelf", "--set-rpath", SEARCH_PATH, place)
        if not path.name.startswith("libconvoy") and path not in ours:
            output("patchelf", "--set-soname", place.name, place)
            packages.add(package_of(path))
    copy_licences(packages, bundle / "licences")
    (bundle / "lib/libconvoy.so").symlink_to("libconvoy.so.0")
    for module in bundle.glob("lib/libconvoy-*.so"):
        (bundle / "bin" / module.name).symlink_to(f"../lib/{module.name}")


def add_python(build: Path, bundle: Path) -> None:
    package = bundle / "python/convoy"
    shutil.copytree(
        build / "python/convoy", package, ignore=shutil.ignore_patterns("*.so", "convoy", "__pycache__")
    )
    (package / "libconvoy.so").symlink_to("../../lib/libconvoy.so.0")
    (package / "convoy").symlink_to("../../bin/convoy")
    wheels = Path(sys.prefix) / "wheels-for-bundles"
    for python in PYTHONS:
        if not any(wheels.glob(f"cffi-*-cp{python.replace('.', '')}-*")):
            download = [sys.executable, "-m", "pip", "download", "--quiet", "--only-binary=:all:"]
            output(*download, "--dest", wheels, "--python-version", python, f"cffi=={version('cffi')}")
    for wheel in wheels.iterdir():
        with zipfile.ZipFile(wheel) as archive:
            archive.extractall(bundle / "python")


def main(build: Path, archive: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        bundle = Path(folder) / "convoy"
        for name in ("bin", "lib", "licences"):
            (bundle / name).mkdir(parents=True)
        add_binaries(build.absolute(), bundle)
        add_python(build, bundle)
        for name in ("include", "tests/gpu", "tests/support"):
            shutil.copytree(ROOT / name, bundle / name, ignore=shutil.ignore_patterns("__pycache__", "*.c"))
        shutil.copy(ROOT / "LICENSE", bundle)
        (bundle / "gpu-check").write_text(GPU_CHECK)
        (bundle / "gpu-check").chmod(0o755)
        with tarfile.open(archive, "w:gz", compresslevel=6) as packed:
            packed.add(bundle, bundle.name)
    print(f"{archive}: {archive.stat().st_size / 2**20:.1f} MiB")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
