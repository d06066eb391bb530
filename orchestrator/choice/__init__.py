"""The one rule by which every command picks a trial, and the paired comparisons that it rests on."""
