"""Adds the licences of the Debian libraries that a package carries. Usage: licences.py WHEEL"""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from auditwheel.wheeltools import InWheel  # type: ignore[import-untyped]

LINKED_IN = "libgrpc-dev"


def package_of(library: Path) -> str:
    pattern = "*" + str(library.resolve()).removeprefix("/usr")
    return subprocess.check_output(["dpkg-query", "--search", pattern], text=True).partition(":")[0]


def copy_licences(packages: Iterable[str], folder: Path) -> None:
    """Debian's notices refer to the common texts, and do not repeat them."""
    shutil.copytree("/usr/share/common-licenses", folder / "common-licenses")
    for package in {*packages, LINKED_IN}:
        shutil.copy(f"/usr/share/doc/{package}/copyright", folder / package)


def add_to_wheel(wheel: Path) -> None:
    with InWheel(wheel, wheel) as root:
        (about,) = root.glob("*.dist-info")
        components = json.loads((about / "sboms/auditwheel.cdx.json").read_text())["components"]
        copy_licences(
            (each["name"] for each in components if each["purl"].startswith("pkg:deb/")), about / "licenses"
        )


if __name__ == "__main__":
    add_to_wheel(Path(sys.argv[1]))
