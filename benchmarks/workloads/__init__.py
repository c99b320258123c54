"""The models that are timed, and the ways in which they are compiled."""
