"""Builds each binary once, early and in parallel."""
