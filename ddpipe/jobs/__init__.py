"""The work that commands and flows share. Both are thin wrappers around these modules."""
