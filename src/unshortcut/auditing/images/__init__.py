"""The audit of removed images: membership attacks and the verdict."""
