"""quantsweep's own container, which holds every kind of stored weight as it is."""
