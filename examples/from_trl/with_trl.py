import sys

from task import brief, correct, dataset
from trl import GRPOConfig, GRPOTrainer

model = sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct"
steps = int(sys.argv[2]) if sys.argv[2:] else 10

config = GRPOConfig(
    output_dir="runs/with_trl",
    reward_weights=[1.0, 0.2],
    per_device_train_batch_size=16,  # responses
    num_generations=4,
    max_completion_length=24,
    learning_rate=1e-5,
    max_steps=steps,
    bf16=False,
    report_to="none",
)
trainer = GRPOTrainer(model, reward_funcs=[correct, brief], args=config, train_dataset=dataset)
trainer.train()
print(trainer.state.global_step, "steps")
