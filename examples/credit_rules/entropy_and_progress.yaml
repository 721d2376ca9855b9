credit:
  function: rules.py:entropy_and_progress
  args: {gamma: 1.0, eta: 0.1}
