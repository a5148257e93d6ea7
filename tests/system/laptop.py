"""A virtual environment with only Millrace's base install, linked from the one that runs the tests."""

import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement


def base_install(folder):
    """Gives its interpreter."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    for distribution in _needed_by(Requirement("millrace"), {}).values():
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(distribution.locate_file(top))
    python = str(folder / "bin" / Path(sys.executable).name)
    absent = (
        "from importlib.util import find_spec; assert not any(map(find_spec, ['torch', 'nats', 'fastapi']))"
    )
    subprocess.run([python, "-c", absent], check=True)
    return python


def _needed_by(requirement, found):
    distribution = metadata.distribution(requirement.name)
    if (key := (distribution.name, *sorted(requirement.extras))) not in found:
        found[key] = distribution
        for each in map(Requirement, distribution.requires or []):
            if not each.marker or any(
                each.marker.evaluate({"extra": extra}) for extra in ("", *requirement.extras)
            ):
                _needed_by(each, found)
    return found
