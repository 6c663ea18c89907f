"""Methods that edit a model's own weights so that it forgets a class or images."""
