"""Finds the pieces of Dynamo's graph that repeat. It changes nothing."""
