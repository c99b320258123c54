"""Finds or chooses the winning config of an autotuned kernel, once for each problem."""
