"""Which tensors each kind of export holds, so that a row can give its size before anything is written."""
