"""Arrays, digests, errors, files and threads: helpers that every package may import."""
