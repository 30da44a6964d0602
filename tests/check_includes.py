"""Checks that the includes in csrc follow the layers in docs/architecture.md, with no cycle."""

import re
import sys
from graphlib import TopologicalSorter
from pathlib import Path

LAYERS = ["tensor", "kv", "backends", "model", "grammar", "scheduler", "speculation", "engine"]
ROOT = Path(__file__).parents[1] / "csrc"


def get_layer_index(path):
    return LAYERS.index(path.parts[0])


includes = {
    path.relative_to(ROOT): list(map(Path, re.findall(r'#include "(.+)"', path.read_text())))
    for path in ROOT.glob("*/**/*.*")
}
TopologicalSorter(includes).prepare()  # Raises CycleError, which lists the files.
violations = [
    f"{source} includes {header}, which is in a higher layer"
    for source, headers in includes.items()
    for header in headers
    if get_layer_index(header) > get_layer_index(source)
]
sys.exit("\n".join(violations) or None)
