"""`gramfit demo`: two lectures as lessons, in which every number is computed at run time."""
