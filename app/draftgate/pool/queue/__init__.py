"""The queue of requests, and the lease that gives one a backend."""
