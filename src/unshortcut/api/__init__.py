"""The verbs. Each checks its input, does its work, and writes its output whole."""
