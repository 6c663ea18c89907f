"""Finding what a model leans on, without labels for it."""
