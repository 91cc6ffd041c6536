"""Hard links, by which a workspace stores a file once, however many of its folders hold it."""

import filecmp
import shutil
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

MIN_BYTES = 2**14
"""A smaller file is not worth a link. That leaves out manifests and other records, which may be edited."""


def link_or_copy(original: Path, copy: Path, root: Path) -> None:
    """Give a file a second name, if it lies under `root` and the file system can; and else copy it.

    lmkiln never changes a file in place, but a user may, so a file from outside the workspace is always copied.
    """
    copy.unlink(missing_ok=True)
    if original.resolve().is_relative_to(root) and original.stat().st_size >= MIN_BYTES:
        with suppress(OSError):
            copy.hardlink_to(original.resolve())
            return
    shutil.copyfile(original, copy)


def find_copies(folders: Iterable[Path]) -> dict[Path, Path]:
    """Map each file in these folders that repeats an earlier one, and is no link to it, to that original."""
    originals: defaultdict[int, list[Path]] = defaultdict(list)  # by size
    copies = {}
    for path in (path for folder in folders for path in sorted(folder.rglob("*")) if path.is_file()):
        size = path.stat().st_size
        if size < MIN_BYTES or any(map(path.samefile, originals[size])):
            continue
        if original := next((other for other in originals[size] if filecmp.cmp(other, path, shallow=False)), None):
            copies[path] = original
        else:
            originals[size].append(path)
    return copies


def replace_with_link(copy: Path, original: Path) -> None:
    """Turn a copy into a link to its original, atomically. On a file system without links it stays a copy."""
    temporary = copy.with_name(f".{copy.name}.link")
    temporary.unlink(missing_ok=True)
    with suppress(OSError):
        temporary.hardlink_to(original)
        temporary.replace(copy)
