"""Labelled images: where they are listed, how they are decoded and how rows are picked."""
