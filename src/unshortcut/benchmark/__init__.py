"""Suites of experiments: planning their cells, running them, and their tables and plots."""
