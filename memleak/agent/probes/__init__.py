"""The counters of each device and of the process, and the sampler that reads them."""
