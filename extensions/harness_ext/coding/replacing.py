"""Gives a file new contents, and leaves all else about it as it was."""

import ctypes
import errno
import fcntl
import os
import stat
import struct
import sys
from contextlib import suppress
from pathlib import Path

from harness_ext.coding.root import Refused

# The kernel drops or recomputes these at any write, since they vouch for the old contents.
_ABOUT_CONTENTS = {"security.capability", "security.ima", "security.evm"}
_FS_IOC_GETFLAGS, _CHATTR_FLAGS = 0x80086601, 0x008380FF
_COPYFILE_ACL, _COPYFILE_XATTR = 1, 4
# What a folder that is read-only, a file that is a mount, or a foreign owner or attribute gives.
_NO_STAND_IN = {errno.EPERM, errno.EACCES, errno.EROFS, errno.EBUSY, errno.EINVAL, errno.ENOTSUP}


def draft_of(file: Path, key: str) -> Path:
    """Where the new contents go first. It is named for the call, to be found after a crash."""
    return file.with_name(f".harness-{key}")


def replace_file(file: Path, data: bytes, key: str) -> None:
    """Write durably: by a rename if a new file can be made just like the old, or else in place."""
    exists = os.path.lexists(file)
    if exists and not (file.is_file() and os.access(file, os.W_OK)):
        raise Refused(f"{file} is read-only, or is not a regular file: choose another path")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        _swap(file, draft_of(file, key), data, exists)
    except OSError as error:
        if not exists or error.errno not in _NO_STAND_IN:
            raise Refused(f"{file} was not written: {error}") from None
        _overwrite(file, data)
        return
    # The journal is about to say that the file was written, and must be right after a power cut.
    folder = os.open(file.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _swap(file: Path, draft: Path, data: bytes, exists: bool) -> None:
    draft.unlink(missing_ok=True)
    mode = 0o600 if exists else 0o666  # The old file may be private.
    try:
        with open(draft, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as new:
            new.write(data)
            new.flush()
            if exists:
                with file.open("rb") as old:
                    _make_alike(old.fileno(), new.fileno())
            os.fsync(new.fileno())
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def _make_alike(old: int, new: int) -> None:
    was, now = os.fstat(old), os.fstat(new)
    if (was.st_uid, was.st_gid) != (now.st_uid, now.st_gid):
        os.fchown(new, was.st_uid, was.st_gid)
    if sys.platform == "linux":
        wanted, inherited = _attributes(old), _attributes(new)
        for name in inherited.keys() - wanted.keys():  # Such as the folder's default ACL.
            os.removexattr(new, name)
        for name, value in wanted.items() - inherited.items():
            os.setxattr(new, name, value)
    elif sys.platform == "darwin":
        if ctypes.CDLL(None).fcopyfile(old, new, None, _COPYFILE_ACL | _COPYFILE_XATTR):
            raise PermissionError(errno.EPERM, "its attributes can't be copied")
    os.fchmod(new, stat.S_IMODE(was.st_mode))  # Last, since a new owner clears the set-id bits.
    if _flags(old) != _flags(new):
        raise PermissionError(errno.EPERM, "it has flags that a new file lacks")


if sys.platform == "linux":

    def _attributes(file: int) -> dict[str, bytes]:
        """The extended attributes, which hold the ACL too."""
        try:
            names = set(os.listxattr(file)) - _ABOUT_CONTENTS
        except OSError as error:
            if error.errno != errno.ENOTSUP:
                raise
            return {}
        return {name: os.getxattr(file, name) for name in names}


def _flags(file: int) -> int:
    """What `chattr` or `chflags` has set."""
    if sys.platform == "linux":
        with suppress(OSError):
            flags: int = struct.unpack_from("i", fcntl.ioctl(file, _FS_IOC_GETFLAGS, bytes(8)))[0]
            return flags & _CHATTR_FLAGS
    return getattr(os.fstat(file), "st_flags", 0)


def _overwrite(file: Path, data: bytes) -> None:
    size = file.stat().st_size
    try:
        # The part past the old end goes first, so that a full disk costs none of the old text.
        with file.open("ab") as stream:
            stream.write(data[size:])
    except OSError as error:
        os.truncate(file, size)
        raise Refused(f"{file} was not written: {error}") from None
    with file.open("r+b") as stream:
        stream.write(data[:size])
        stream.truncate(len(data))
        os.fsync(stream.fileno())
