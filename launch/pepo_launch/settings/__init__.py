"""From the command line, a YAML file or Python values to checked settings."""
