"""Every key, declared once in `schema.py`; and checking, comparing and storing settings."""
