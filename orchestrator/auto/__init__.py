"""From a model and a goal to the spec of a search, and from that search's rows to the evidence for its pick."""
