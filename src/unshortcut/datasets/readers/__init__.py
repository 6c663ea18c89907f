"""The forms that DATA comes in, each read into one table."""
