"""Writing files so that nothing is lost."""

import hashlib
import os
import pathlib
import re
import shutil
import uuid

from autofit._base.errors import InputError

# Every file that autofit writes for a user has this near its start.
MARK = "Written by autofit"
_SEAL = "# A search replaces this file only while it has the checksum "
_SEAL_LINE = re.compile(rf"^{_SEAL}(\w+)\.$", re.MULTILINE)


def sealed(text: str) -> str:
    """`text`, which is Python, with a last line that lets `check_output` see any edit."""
    return f"{text}\n{_SEAL}{_checksum(text)}.\n"


def _checksum(text: str) -> str:
    return hashlib.sha256(text.strip().encode()).hexdigest()[:16]


def _is_as_sealed(text: str) -> bool:
    seal = _SEAL_LINE.search(text)
    return seal is not None and seal[1] == _checksum(text.replace(seal[0], "", 1))


def write_atomically(path: pathlib.Path, text: str) -> None:
    """A reader sees the old file or the new one, never a part."""
    path = path.resolve()
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary.write_text(text, encoding="utf-8")
        if path.exists():
            shutil.copymode(path, temporary)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def check_output(path: pathlib.Path, force: bool) -> None:
    """Refuses a path that cannot be written, or whose file holds anything that autofit did not write."""
    if path.exists() and not path.is_file():
        raise InputError(f"Cannot write {path}: it is not a regular file. Give the name of one.")
    if not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise InputError(f"Cannot write {path}: its folder is missing or read-only. Choose another path.")
    if force or not path.exists():
        return
    # Reading as text makes line endings alike, and drops the mark that some editors put first.
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        start = file.read(200)
        text = start + file.read() if MARK in start else ""
    if not text:
        raise InputError(
            f"{path} exists, and autofit did not write it. Choose another path, or pass --force."
        )
    if not text.startswith("<!doctype html>") and not _is_as_sealed(text):
        doubt = "has been edited" if _SEAL in text else "has no checksum, so it may have been edited"
        raise InputError(
            f"{path} {doubt} since autofit wrote it. Choose another path, or move your changes into the "
            "config and pass --force."
        )


def save(path: pathlib.Path, text: str, force: bool) -> None:
    """Writes a file for the user."""
    check_output(path, force)
    try:
        write_atomically(path, text)
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Any earlier file is intact, and the compiles are cached."
        ) from None
