"""Import paths that running jobs may hold in an environment variable."""
