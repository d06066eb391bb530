"""Finding, fetching and loading a model; its layers and blocks, and swapping them."""
