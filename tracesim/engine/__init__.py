"""The compiled simulator: vLLM's scheduler and its clock, for any number of replicas."""
