"""The store: files in a folder or a bucket, the artifacts that they hold, locks, and a cache of remote files."""
