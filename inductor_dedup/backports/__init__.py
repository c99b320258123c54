"""Speed-ups that later releases of torch have themselves, one a file."""
