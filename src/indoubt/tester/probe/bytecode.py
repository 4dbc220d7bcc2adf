"""A run may not write bytecode beside a library, so what it lacks is kept in a folder that lasts for the check."""

import importlib.machinery
import os
import zlib


def keep_bytecode_in(folder: str) -> None:
    loader = importlib.machinery.SourceFileLoader
    read, write = loader.get_data, loader.set_data

    def kept(path: str) -> str:
        # Each copy of a project has its libraries at another path. Python checks that the bytecode fits its source.
        mark = zlib.crc32(os.fsencode(path.rpartition("-packages/")[2]))
        return os.path.join(folder, f"{mark:08x}-{os.path.basename(path)}")

    def get_data(source: importlib.machinery.SourceFileLoader, path: str) -> bytes:
        if str(path).endswith(".pyc") and os.access(own := kept(str(path)), os.F_OK):
            return read(source, own)
        return read(source, path)

    def set_data(source: importlib.machinery.SourceFileLoader, path: str, data: bytes, **options: int) -> None:
        write(source, kept(path), data, **options)

    loader.get_data, loader.set_data = get_data, set_data  # type: ignore[method-assign, assignment]
