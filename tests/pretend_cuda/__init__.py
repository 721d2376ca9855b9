"""A pretend CUDA device for a CPU build of torch, so that tests run the code that only a GPU takes.

    PYTHONPATH=tests/pretend_cuda/startup PRETEND_GPUS=2 pepo train rollout.engine=transformers

Values are real and lie in host RAM. A storage carries a mark that says which device it is on, so the device
refuses what CUDA would refuse, and counts its live bytes. It has no streams, no fragmentation, no real
kernels and no real NCCL, and vLLM does not run on it. A run on it is never a GPU run.
"""
