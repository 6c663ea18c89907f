"""The kinds of cue that discovery knows."""
