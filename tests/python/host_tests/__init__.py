"""`regard.enable` on the models of each library."""
