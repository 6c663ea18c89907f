"""What every method shares: the step loop, the search on validation data, precision and ranks."""
