credit:
  function: rules.py:surprisal_band
  args: {low: 0.2, high: 2.0}
rollout:
  entropy_temperature: ${rollout.temperature} # the rule compares the entropy with the logprob
