"""The kinds of cue that discovery knows. Importing one registers it."""

from unshortcut.discovery.cues import borders, casts, marks, styles, surroundings

__all__ = ["borders", "casts", "marks", "styles", "surroundings"]
