name: clip_cov
