"""The audit of a forgotten class: attacks, their evidence and the verdict."""
