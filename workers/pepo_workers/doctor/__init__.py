"""What `pepo doctor` runs and checks."""
