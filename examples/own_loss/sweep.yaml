# With -m, a value with commas is swept. The cells of ppo leave out the function and its arguments.
seed: 0,1
loss:
  objective: ppo,custom
  function: loss.py:uncertain_clip
  args:
    strength: 0.1,0.3
learner:
  updates_per_step: 2 # with one, every ratio is 1 and nothing is clipped
run:
  dir: runs/own_loss
