"""What calibrated methods learn from data: each layer's input statistics, and its sensitivity."""
