"""Tables and pages made from stored rows."""
