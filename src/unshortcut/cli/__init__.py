"""Arguments in, text out. Nothing here imports torch until a command runs."""
