"""Corrections of faults in torch and Triton, one a file."""
