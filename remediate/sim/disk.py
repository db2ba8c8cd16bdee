"""A simulated node's files, as its own firmware, kernel and tools reach them."""

import os
import shutil
from pathlib import Path


class Disk:
    def __init__(self, root: Path) -> None:
        self.root = root

    def at(self, path: str) -> Path:
        return self.root / os.path.normpath("/" + path).lstrip("/")

    def read(self, path: str) -> str | None:
        try:
            return self.at(path).read_bytes().decode("utf-8", "surrogateescape")
        except OSError:
            return None

    def write(self, path: str, content: str | bytes) -> None:
        target = self.at(path)
        data = content if isinstance(content, bytes) else content.encode("utf-8", "surrogateescape")
        try:
            target.write_bytes(data)
        except FileNotFoundError:
            self.make_folder(os.path.dirname(path))
            target.write_bytes(data)

    def make_folder(self, path: str) -> None:
        self.at(path).mkdir(0o755, parents=True, exist_ok=True)

    def link(self, path: str, target: str) -> None:
        """Make a symbolic link, always relative so that it cannot lead out of the tree."""
        self.make_folder(os.path.dirname(path))
        self.at(path).symlink_to(os.path.relpath(target, os.path.dirname(path)))

    def remove(self, path: str) -> None:
        target = self.at(path)
        if target.is_dir() and not target.is_symlink():
            shutil.rmtree(target)
        else:
            target.unlink(missing_ok=True)

    def glob(self, pattern: str) -> list[str]:
        found = (path for path in self.root.glob(pattern.lstrip("/")) if not path.name.startswith("."))
        return sorted("/" + str(path.relative_to(self.root)) for path in found)
