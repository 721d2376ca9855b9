"""Takes a training, an evaluation, an analysis or an export from its settings to its end."""
