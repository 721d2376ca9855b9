name: top_fraction
