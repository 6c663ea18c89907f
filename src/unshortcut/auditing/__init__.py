"""Measuring a model on test images: accuracies, attacks, the verdict and the diagnosis."""
