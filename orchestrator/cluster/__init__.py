"""Where trials run: this machine, under a private Ray or none, or a cluster that is joined."""
