"""The Ray that a run uses, which is either a private one on this machine or a cluster that it joins."""
