"""Where things are kept: files in a folder or on S3, their Arrow form, locks, and a cache of remote ones."""
