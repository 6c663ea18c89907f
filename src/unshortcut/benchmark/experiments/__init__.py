"""What a benchmark runs and measures."""
