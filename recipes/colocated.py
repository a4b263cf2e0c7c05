"""GRPO on a GPU that the engine and the trainer use in turn: sleep, train, wake."""

import time

from accelerate import Accelerator

from recipes import grpo
from rollout import Engine


def main() -> None:
    arguments = grpo.argument_parser(__doc__).parse_args()
    accelerator = Accelerator()
    model, optimizer = accelerator.prepare(*grpo.load_policy(arguments.model, accelerator.device))
    # Leaves room for the optimiser's state, which appears at the first step and then stays.
    with Engine(arguments.model, device=accelerator.device, load="empty", memory=0.6) as engine:
        engine.update_weights(model, version=0)
        before = grpo.held_out_reward(engine)
        for step in range(1, arguments.steps + 1):
            start = time.perf_counter()
            # Under `accelerate launch`, each rank samples other prompts on an engine of its own.
            share = step * accelerator.num_processes + accelerator.process_index
            rollouts, rewards = grpo.sample_step(engine, share)
            seconds = time.perf_counter() - start

            engine.sleep(level=2)  # The trainer has the GPU.
            gap = grpo.train_step(model, optimizer, rollouts, rewards, accelerator.backward)
            engine.wake("weights")
            engine.update_weights(model)
            engine.wake()
            if accelerator.is_main_process:
                grpo.log_step(step, rollouts, rewards, seconds, gap)
        accelerator.print(f"held-out reward {before:.2f} -> {grpo.held_out_reward(engine):.2f}")


if __name__ == "__main__":
    main()
