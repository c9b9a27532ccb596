"""Control over the data: the policies of requests, deletions, pins and prefetches."""
