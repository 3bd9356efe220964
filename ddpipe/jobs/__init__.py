"""What the commands and the flows both do."""
