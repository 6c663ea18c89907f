"""One file per command. Its parameters carry the names of the Python verb's."""
