"""The gate for every release: models that others wrote must compile as rightly as with stock.

`python dev.py verify` runs it. docs/testing.md says what it covers.
"""
