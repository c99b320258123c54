"""Counts and times what is done for each kernel, and presents it."""
