"""The file formats that a model comes in and goes back to."""
