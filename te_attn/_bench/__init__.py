"""The benchmark: checks each contestant's result on a workload, then times it."""
