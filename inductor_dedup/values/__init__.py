"""Plain data that the features hand to each other. Nothing here patches anything."""
