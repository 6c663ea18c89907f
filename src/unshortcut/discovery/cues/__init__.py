"""The kinds of cue that discovery knows. Importing one registers it."""

from unshortcut.discovery.cues import borders, casts, framing, marks, styles, surroundings

__all__ = ["borders", "casts", "framing", "marks", "styles", "surroundings"]
