"""Block hashes in, hits and jobs out."""
