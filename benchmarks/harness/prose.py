"""English that every machine has: pages of Python's own manual."""

from pathlib import Path
from pydoc_data.topics import topics

PAGES = "objects", "execmodel", "exceptions", "naming", "customization", "types"
PROSE = "\n".join(map(topics.__getitem__, PAGES))


def write_prose(path: Path) -> Path:
    path.write_text(PROSE, "utf-8")
    return path
