"""What a model leans on, and where it goes wrong."""
