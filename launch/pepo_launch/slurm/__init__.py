"""What train.sbatch runs on a job's nodes."""
