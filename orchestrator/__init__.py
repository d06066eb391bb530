"""Many trials: specs, execution on Ray, the result store and its reports."""
