"""Methods that drop what the original learned, and so can be exact."""
