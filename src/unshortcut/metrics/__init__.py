"""Figures from predictions and labels, with their 95% intervals."""
