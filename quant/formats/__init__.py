"""What is stored: the levels that codes stand for, their bytes, and the kernels that multiply by them."""
