"""One measured workload in this process: it is stepped, sampled, and diagnosed on request."""
