"""The audit of a multi-label model."""
