"""Defines each distinct kernel once in the code that Inductor generates."""
