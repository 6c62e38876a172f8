"""What `regard.enable` does to the models of other libraries."""
