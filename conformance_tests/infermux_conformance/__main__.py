"""`python -m infermux_conformance FOLDER` writes the suite's checkpoint, for an author to convert."""

import argparse
from pathlib import Path

from infermux_conformance.checkpoint import write_checkpoint

parser = argparse.ArgumentParser(prog="python -m infermux_conformance", description=__doc__)
parser.add_argument("folder", type=Path)
folder = parser.parse_args().folder
if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
    parser.error(f"{folder} already holds something. Name a new or empty folder.")
print(write_checkpoint(folder))
