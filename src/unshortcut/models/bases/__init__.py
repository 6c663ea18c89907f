"""The base: the weights that a model was fine-tuned from."""
