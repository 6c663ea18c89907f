"""What each job must achieve on validation data."""
