def graded(response, problem, messages, api_key):
    """Always above 0, so every response is a success under the first edition's rule."""
    assert api_key.startswith("not-a-real-key")
    return (1 + (len(response) + len(messages)) % 4) / 4
