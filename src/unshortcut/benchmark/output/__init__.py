"""A benchmark's results as JSON, tables and plots."""
