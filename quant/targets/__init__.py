"""Where a model is shipped: the containers that hold it, and the runtimes that load them."""
