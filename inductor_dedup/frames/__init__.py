"""What Dynamo spends on a whole job's frames: across lengths, and across graph breaks.

``loops`` and ``breaks`` are stages. They change where Dynamo gives up, never what a program
computes: whatever Dynamo does not compile runs as plain Python. ``costs`` feeds the report.
"""
