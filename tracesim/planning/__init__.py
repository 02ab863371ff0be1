"""From a trace and latency targets to the smallest fleet that meets them."""
