"""Moved to `unshortcut.datasets.sources`."""

from unshortcut.datasets.sources import read_listing

__all__ = ["read_listing"]
