"""verl's unedited trainer, with the engine as its sampler."""

import json

import pytest

GAP = "training/rollout_probs_diff_max"
LORA = "~model.lora_rank=4 ~actor.optim.lr=1e-2 ~actor.use_kl_loss=True"
TWO_RANKS = "trainer.n_gpus_per_node=2 ~rollout.tensor_model_parallel_size=2"


def column(steps, name):
    return [each[name] for each in steps]


def assert_trained_with_no_gap(steps):
    assert column(steps, GAP) == [0] * 3
    assert min(column(steps, "actor/grad_norm")) > 0


def test_grpo_has_no_gap_and_a_resumed_run_draws_the_same(main_ppo, tmp_path):
    def outputs(folder):
        lines = (tmp_path / folder / "3.jsonl").read_text().splitlines()
        return sorted(json.loads(line)["output"] for line in lines)

    both = "~actor.use_kl_loss=True trainer.save_freq=2 ~actor.calculate_sum_pi_squared=True"
    steps = main_ppo(both + " trainer.rollout_data_dir={work}/whole")
    assert_trained_with_no_gap(steps)
    assert steps[0]["actor/kl_loss"] == 0 < steps[-1]["actor/kl_loss"]
    assert len(set(outputs("whole"))) > 8

    (again,) = main_ppo(
        both + " trainer.rollout_data_dir={work}/resumed trainer.resume_mode=resume_path"
        " trainer.resume_from_path={work}/checkpoints/global_step_2"
    )
    assert (again["step"], again[GAP]) == (3, 0)
    assert outputs("resumed") == outputs("whole")


@pytest.mark.slow
def test_a_tool_agent_with_lora_and_tensor_parallelism(main_ppo):
    steps = main_ppo(
        f"{LORA} {TWO_RANKS} data.max_response_length=128 ~rollout.multi_turn.enable=True"
        " ~rollout.agent.default_agent_loop=tool_agent"
        " ~rollout.multi_turn.function_tool_path={here}/task.py"
    )
    assert_trained_with_no_gap(steps)
    assert steps[0]["actor/kl_loss"] == 0 < steps[-1]["actor/kl_loss"]
    assert max(column(steps, "training/num_turns/max")) >= 4


@pytest.mark.slow
@pytest.mark.parametrize("loss", ["k3", "forward_kl_topk"])
def test_a_teacher(main_ppo, teacher, loss):
    """verl takes the likeliest ids only from the back ends that it knows by name."""
    own, name = "distillation.teacher_models.teacher_model", "rollout" if loss == "k3" else "sglang"
    steps = main_ppo(
        "distillation.enabled=True distillation.nnodes=1 distillation.n_gpus_per_node=1"
        f" {own}.model_path={teacher} {own}.inference.tensor_model_parallel_size=1"
        f" {own}.inference.max_num_seqs=32 distillation.distillation_loss.use_task_rewards=False"
        f" {own}.inference.name={name} distillation.distillation_loss.loss_mode={loss}"
    )
    assert_trained_with_no_gap(steps)
    assert min(column(steps, "actor/distillation/loss")) > 0


@pytest.mark.slow
def test_separate_rollout_gpus_with_merged_lora(main_ppo):
    steps = main_ppo(
        f"{LORA} ~model.lora.merge=True trainer.v1.trainer_mode=separate_async"
        " trainer.v1.separate_async.parameter_sync_step=1"
        " trainer.v1.separate_async.num_warmup_batches=0"
        " ~rollout.nnodes=1 ~rollout.n_gpus_per_node=1 ~rollout.checkpoint_engine.backend=files"
        " +~rollout.checkpoint_engine.engine_kwargs.files.folder={work}"
    )
    assert_trained_with_no_gap(steps)
    assert steps[0]["actor/kl_loss"] == 0 < steps[-1]["actor/kl_loss"]


@pytest.mark.slow
def test_partial_rollouts_go_on_under_the_next_weights(main_ppo):
    steps = main_ppo(
        "trainer.v1.trainer_mode=colocate_async ~rollout.max_num_seqs=3 ~rollout.ignore_eos=True"
        " data.max_response_length=200"
    )
    assert steps[0][GAP] == 0 < steps[1][GAP]
    assert max(column(steps, "training/off_policy/trajectory_spans/max")) > 1


@pytest.mark.slow
def test_with_verls_own_engine_there_is_a_gap(main_ppo):
    steps = main_ppo(
        "~model.external_lib=null ~actor.strategy=fsdp2 ~actor.use_torch_compile=False"
        " +~model.override_config.attn_implementation=sdpa trainer.n_gpus_per_node=2"
    )
    assert [0 < gap < 0.1 for gap in column(steps, GAP)] == [True] * 3
