"""Suites and studies: running them, keeping what is finished, and their tables and plots."""
