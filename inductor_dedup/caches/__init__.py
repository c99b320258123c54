"""The caches of torch, Triton and vLLM: where they are, and what is in their keys."""
