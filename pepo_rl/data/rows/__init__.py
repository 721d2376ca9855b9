"""From a row to a question and its answer."""
