"""What we do at each stage of a kernel's compilation. No stage imports another."""
