"""What is kept on disk between runs. Nothing here imports torch, so the tools start at once."""
