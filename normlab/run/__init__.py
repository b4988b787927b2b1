"""A case to a measurement with its evidence, by way of a worker process."""
