"""Methods that remove a bias or a shortcut."""
