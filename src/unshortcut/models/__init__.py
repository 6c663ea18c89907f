"""Model files in and out, and the one adapter through which everything else sees a model."""
