"""The equations, on plain tensors. Each is tested against a dense float64 result."""
