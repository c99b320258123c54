"""Cuts what Dynamo and AOTAutograd spend on each further launch of a kernel."""
