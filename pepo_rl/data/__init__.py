"""From the sources that the settings name to the prompts of a run."""
