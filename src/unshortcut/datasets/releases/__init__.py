"""Public datasets as people download them, each turned into the rows of a manifest."""
