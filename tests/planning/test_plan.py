"""Plans of training runs: against arithmetic, `memory` and `predict`, two real ranks, and recorded runs."""

import csv
import functools
import json
import os
import socket
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from click.testing import CliRunner

import flopmeter as fm
from flopmeter.cli.main import main

DATA = Path(__file__).parents[1] / "data"
WIDTH, INNER, KEYS, LAYERS, VOCABULARY, SEQ = 2048, 5120, 512, 4, 32_000, 2048
BLOCK = 2 * WIDTH * (WIDTH + KEYS) + 3 * WIDTH * INNER + 2 * WIDTH
PARAMS = LAYERS * BLOCK + 2 * VOCABULARY * WIDTH + WIDTH
STREAM = 2 * SEQ * WIDTH  # bytes
ALONE = {"tp": 1, "pp": 1, "cp": 1, "zero": 0, "micro_batch": 1, "checkpointing": False}


@functools.cache
def llama(**changes):
    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_attention_heads": 16, "num_key_value_heads": 4}
    sizes |= {"num_hidden_layers": LAYERS, "vocab_size": VOCABULARY, "dtype": "bfloat16"}
    return fm.LanguageModel(transformers.LlamaConfig(**sizes | changes))


def layout(gpus=1, llm=None, global_batch=8, **given):
    return fm.plan(llm or llama(), on="h100", gpus=gpus, seq=SEQ, global_batch=global_batch, **ALONE | given)[0]


def exchanged(one):
    return {(collective.purpose, collective.operation): collective.bytes for collective in one.collectives}


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)))


@pytest.mark.parametrize(
    ("changes", "options", "optimizer"),
    [
        ({}, {}, "adamw"),
        ({"tie_word_embeddings": True}, {}, "sgd"),
        ({"dtype": "float32"}, {"autocast": "bf16"}, "adamw"),
        ({}, {"lora": 8}, "adamw"),
    ],
)
def test_one_gpu_with_the_models_own_code_equals_memory_and_predict(changes, options, optimizer):
    llm, step = llama(**changes).with_options(**options), {"task": "train", "seq": SEQ, "optimizer": optimizer}
    planned = layout(llm=llm, global_batch=1, framework="plain", optimizer=optimizer)
    assert planned.peak == pytest.approx(fm.memory(llm, target="h100", **step).peak, rel=1e-5)
    predicted = fm.predict(llm, on="h100", **step)
    # A plan lets the host run ahead through the whole pass, where a prediction follows it from kernel to kernel.
    waited = predicted.by("limit").get("launches", 0)
    assert planned.time["compute"] + planned.time["optimizer"] == pytest.approx(predicted.seconds - waited, rel=1e-6)
    assert planned.seconds == pytest.approx(predicted.seconds, rel=0.05)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_larger_micro_batch_follows_from_one_sequence(checkpointing):
    step = {"task": "train", "seq": SEQ, "batch": 8, "optimizer": "adamw", "checkpointing": checkpointing}
    planned = layout(micro_batch=8, checkpointing=checkpointing, framework="plain")
    assert planned.peak == pytest.approx(fm.memory(llama(), target="h100", **step).peak, rel=0.01)
    # torch's checkpoint stops before a block's last product, which is a sixteenth of a step with checkpointing.
    assert planned.seconds == pytest.approx(
        fm.predict(llama(), on="h100", **step).seconds, rel=0.07 if checkpointing else 0.01
    )


@pytest.mark.parametrize(("zero", "gradients", "optimizer"), [(0, 4, 12), (1, 4, 12 / 8), (2, 4 / 8, 12 / 8)])
def test_zero_shards_the_state_and_then_the_gradients(zero, gradients, optimizer):
    held = layout(8, zero=zero).at_peak
    expected = [2 * PARAMS, gradients * PARAMS, optimizer * PARAMS]
    assert [held["parameters"], held["gradients"], held["optimizer"]] == pytest.approx(expected, rel=1e-5)


def test_fused_kernels_keep_what_megatrons_do():
    # In bf16: the input and output of two norms, q and the attention's output; k and v; gate, up and their product.
    block = 2 * SEQ * (6 * WIDTH + 2 * KEYS + 3 * INNER) + 4 * SEQ * 16  # with a sum for each head's softmax
    deeper = layout(llm=llama(num_hidden_layers=LAYERS + 2))
    assert deeper.at_peak["activations"] - layout().at_peak["activations"] == 2 * block
    assert layout(2, tp=2).at_peak["activations"] == pytest.approx(layout().at_peak["activations"] / 2, rel=1e-3)
    assert layout(2, cp=2).at_peak["activations"] == pytest.approx(layout().at_peak["activations"] / 2, rel=1e-3)
    without = layout(2, tp=2, sequence_parallel=False).at_peak["activations"]
    assert without - layout(2, tp=2).at_peak["activations"] == pytest.approx((4 * LAYERS + 2) * STREAM / 2, rel=0.01)


@pytest.mark.parametrize("model_type", ["mpt", "bloom"])
def test_attention_that_is_written_out_is_planned_as_a_kernel(model_type):
    def activations(seq):
        sizes = {"hidden_size": 256, "num_attention_heads": 4, "num_hidden_layers": 3, "vocab_size": 512}
        config = transformers.AutoConfig.for_model(model_type, **sizes, max_seq_len=seq)
        return fm.plan(config, on="h100", gpus=1, seq=seq, global_batch=1, **ALONE)[0].at_peak["activations"]

    assert activations(8192) == pytest.approx(4 * activations(2048), rel=0.01)


def test_a_pipeline_has_a_bubble_and_its_first_stage_holds_a_micro_batch_for_each():
    llm = llama(num_hidden_layers=8, vocab_size=128)  # so that the stages are even
    piped = layout(4, llm, global_batch=12, pp=4)
    busy = piped.seconds - piped.time["bubble"] - piped.time["optimizer"] - layout(2, llm).time["host"]
    assert piped.time["bubble"] / busy == pytest.approx((4 - 1) / 12, rel=0.1)
    assert piped.at_peak["activations"] == pytest.approx(layout(llm=llm).at_peak["activations"], rel=0.04)
    assert exchanged(layout(2, pp=2)) == {("pipeline", "send"): 8 * STREAM}
    tied = exchanged(layout(2, llama(tie_word_embeddings=True), pp=2))
    assert tied["pipeline", "all_reduce"] == 4 * VOCABULARY * WIDTH


def test_the_bytes_on_each_link():
    # Sixteen ranks on two nodes: a ring sends 15/16 of the gradients twice, and one hop in eight leaves a node.
    (reduced,) = layout(16, global_batch=16).collectives
    sent = 2 * 15 / 16 * 4 * PARAMS
    assert (reduced.sent_in_the_node, reduced.sent_on_the_network) == pytest.approx((sent * 7 / 8, sent / 8), rel=1e-5)
    slow, quick = (layout(16, global_batch=16, network_gbs=gbs).time["data"] for gbs in (1, 50))
    assert slow > sent / 8 / 1e9 * 0.9 > 10 * quick
    # Each block and the embedding write the stream, and each block and the head read it, twice a block.
    assert exchanged(layout(2, tp=2))["tensor", "reduce_scatter"] == 8 * 2 * (2 * LAYERS + 1) * STREAM
    # q, k, v and the output, forward and backward, for half of the tokens.
    assert exchanged(layout(2, cp=2))["context", "all_to_all"] == 8 * LAYERS * 2 * (2 * STREAM + 4 * SEQ * KEYS) / 2


@pytest.mark.slow
def test_the_bytes_of_each_collective_are_those_of_two_real_ranks(tmp_path):
    sizes = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=3, vocab_size=256)
    config.save_pretrained(tmp_path)
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    command = [sys.executable, str(Path(__file__).with_name("planned_rank.py"))]
    options = {"env": os.environ | {"GLOO_SOCKET_IFNAME": loopback}, "stdout": subprocess.PIPE}
    ranks = [subprocess.Popen([*command, str(rank), str(tmp_path)], **options) for rank in (0, 1)]
    try:
        seen = [json.loads(rank.communicate(timeout=240)[0].splitlines()[-1]) for rank in ranks][0]  # noqa: RUF015
    finally:
        for rank in ranks:
            rank.kill()
    for name, given in {"ddp": {}, "fsdp": {"zero": 3}, "tensor": {"tp": 2}}.items():
        batch = 3 if name == "tensor" else 6
        fixed = ALONE | {"micro_batch": 3, "framework": "plain"} | given
        planned = fm.plan(config, on="h100", gpus=2, seq=16, global_batch=batch, **fixed)[0]
        expected = {one.operation.replace("_", ""): one.bytes for one in planned.collectives}
        kinds = ("allreduce", "allgather", "reducescatter")
        assert {
            next(kind for kind in kinds if kind in op.replace("_", "")): size for op, size in seen[name].items()
        } == expected


def test_experts_are_spread_and_marked_as_untested():
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 3, "num_attention_heads": 8}
    llm = fm.LanguageModel(transformers.MixtralConfig(**sizes, num_local_experts=8, num_experts_per_tok=2))
    together, spread = layout(4, llm, ep=1), layout(4, llm, ep=4)
    experts = 3 * 8 * 3 * 512 * 1024
    assert together.at_peak["parameters"] - spread.at_peak["parameters"] == 2 * experts * 3 / 4
    # Two micro-batches and three blocks. Two copies of each token go and come back, forward and backward.
    assert exchanged(spread)["experts", "all_to_all"] == 2 * 3 * 4 * (2 * 2 * SEQ * 512)
    assert "untested" in spread.evidence and "untested" in repr(spread)
    assert spread.high / spread.low > together.high / together.low


def test_a_search_keeps_what_is_given_and_puts_the_quickest_that_fits_first():
    llm = llama(num_hidden_layers=48, intermediate_size=8 * INNER)
    plan = fm.plan(llm, on="h100", gpus=16, seq=SEQ, global_batch=64, tp=2, tokens="1B", price=2)
    assert {(one.tp, one.dp * one.pp * one.cp, one.dp * one.micro_batch * one.micro_batches) for one in plan} == {
        (2, 8, 64)
    }
    fitting = [one.seconds for one in plan if one.fits]
    assert fitting == sorted(fitting) and [one.fits for one in plan] == sorted((one.fits for one in plan), reverse=True)
    assert len({one.pp for one in plan}) > 1 and not plan[-1].fits
    best = plan[0]
    again = {name: getattr(best, name) for name in ALONE}
    assert fm.plan(llm, on="h100", gpus=16, seq=SEQ, global_batch=64, **again)[0].seconds == best.seconds
    assert best.days == pytest.approx(1e9 / (64 * SEQ) * best.seconds / 86_400)
    assert best.dollars == pytest.approx(2 * 16 * 24 * best.days) and best.low < best.seconds < best.high
    needed = 64 * llm.train(1, SEQ).matmul_flops
    assert best.mfu == pytest.approx(needed / best.seconds / 16 / fm.device("h100").peaks["bf16"], rel=1e-4)


def test_days_finds_the_fewest_gpus():
    sizes = {"on": "h100", "seq": SEQ, "global_batch": 256, "tokens": "100B"}
    found = fm.plan(llama(), days=1, **sizes)[0]
    assert found.days <= 1
    fewer = [count for count in (1, 2, 3, 4, 6, 8, 16, 24, 32, 48, 64) if count < found.gpus]
    assert len(fewer) > 1 and all(one.days > 1 for one in fm.plan(llama(), gpus=fewer, **sizes).best)
    assert "No number of H100 SXM trains" in repr(fm.plan(llama(), days=0.0001, **sizes))


def test_when_nothing_fits_it_says_what_is_nearest_and_what_would_help():
    plan = fm.plan(llama(intermediate_size=256 * INNER), on="h100", gpus=2, seq=SEQ, global_batch=2)
    assert not any(one.fits for one in plan) and plan[0].peak == min(one.peak for one in plan)
    printed = " ".join(repr(plan).split())
    assert "Nothing fits" in printed and "the optimizer's state" in printed and "GPUs" in printed
    enough = plan.steps[0].fits_on
    sizes = {"on": "h100", "seq": SEQ, "global_batch": 2}
    assert [
        fm.plan(llama(intermediate_size=256 * INNER), gpus=gpus, **sizes)[0].fits for gpus in (enough // 2, enough)
    ] == [False, True]
    assert "--tensor-model-parallel-size" not in printed


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"gpus": 6, "tp": 3}, "does not divide the 16 heads. The nearest that do are 2 and 4"),
        ({"gpus": 3, "tp": 1, "pp": 1}, "global batch of 8 does not divide among 3 data-parallel ranks. One of 6 or 9"),
        ({"gpus": 6, "tp": 4}, "6 GPUs cannot be split into tp 4.* 4 and 8"),
        ({"gpus": 8, "micro_batch": 3}, "does not divide the global batch of 8. The nearest that do are 2 and 4"),
        ({"gpus": 8, "pp": 8}, "only 4 blocks"),
        ({"gpus": 3, "cp": 3}, "does not divide the length of 2,048"),
        ({"gpus": 8, "ep": 2}, "no experts"),
        ({"gpus": 8, "zero": 4}, "from 0 to 3"),
        ({"gpus": 10**9}, "past the limit"),
        ({"gpus": 8, "global_batch": "4M"}, "in sequences"),
        ({"gpus": 8, "price": 2}, "--tokens"),
        ({"gpus": 8, "on": "v100"}, "Use fp16"),
        ({"gpus": 0}, "gpus"),
        ({"days": 30}, "--days with --tokens"),
        ({}, "Give --gpus"),
        ({"gpus": 8, "network_gbs": float("nan")}, "above 0"),
        ({"gpus": 8, "framework": "megatrn"}, "megatron"),
        ({"gpus": 8, "batch": 2}, "--global-batch"),
        ({"gpus": 8, "on": fm.Device("New", peaks={"bf16": 1e15}, bandwidth=1e12, memory=10**11)}, "link_gbs"),
    ],
)
def test_bad_input_names_its_cause_and_the_remedy(given, message):
    with pytest.raises(fm.InputError, match=message):
        fm.plan(llama(), **{"on": "h100", "seq": SEQ, "global_batch": 8} | given)


def test_the_layout_in_megatrons_and_torchtitans_words():
    one = layout(32, llama(num_hidden_layers=6), tp=2, pp=4, cp=2, zero=1, micro_batch=2, checkpointing=True)
    assert " ".join(one.megatron) == (
        "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 4 --pipeline-model-parallel-layout "
        '"Et*1|(tt|)*2,t*1,L" --sequence-parallel --context-parallel-size 2 --cp-comm-type a2a '
        "--use-distributed-optimizer --recompute-granularity full --recompute-method uniform --recompute-num-layers 1 "
        "--cross-entropy-loss-fusion --bf16 --micro-batch-size 2 --global-batch-size 8 --seq-length 2048"
    )
    assert {
        "config.parallelism.data_parallel_shard_degree = 2",
        "config.parallelism.num_pp_microbatches = 2",
        f"config.training.num_tokens_per_train_step = {8 * SEQ}",
        "config.activation_remat = FullActivationRematConfig()",
    } < set(one.torchtitan)


def test_the_command_and_its_saved_file(tmp_path):
    model = "plan", DATA / "configs/llama-3.1-8b", "--set", "num_hidden_layers=4", "--seq", "2k", "--tokens", "1T"
    page = tmp_path / "plan.html"
    result = run(*model, "--on", "h100,a100", "--gpus", "8,16", "--price", "h100=2.5", "--json", "--html", page)
    (tmp_path / "plan.json").write_text(result.stdout)
    plan = fm.load(tmp_path / "plan.json")
    assert plan.to_json().strip() == result.stdout.strip() and "<svg" in page.read_text()
    assert [(one.gpus, one.dollars is not None) for one in plan.best] == [
        (8, False),
        (16, False),
        (8, True),
        (16, True),
    ]
    assert "GPU-hours" in run("show", tmp_path / "plan.json").stdout
    assert run("plan", "torchvision:resnet18", "--on", "h100", "--gpus", 8).exit_code == 2


def test_a_saved_sample_opens():
    saved = json.loads((DATA / "saved/plan-v1.json").read_text())["layouts"]
    plan = fm.load(DATA / "saved/plan-v1.json")
    assert [(one.tp, one.peak, one.seconds) for one in plan] == [
        (one["tp"], one["peak"], one["seconds"]) for one in saved
    ]


@pytest.mark.slow
def test_megatrons_recorded_peaks_and_times(recordings):
    with open(recordings / "timings/training.csv") as file:
        rows = [row for row in csv.DictReader(file) if row["source"] == "simumax" and row["micro_batches"] == "4"]
    config = transformers.AutoConfig.from_pretrained(DATA / "configs/llama-3.1-70b", num_hidden_layers=12)
    llm, errors = fm.LanguageModel(config, target="b200"), []
    for row in rows:
        given = {name: int(row[name]) for name in ("gpus", "global_batch", "tp", "pp", "cp", "micro_batch")}
        planned = fm.plan(llm, on="b200", seq=int(row["seq_tokens"]), zero=1, checkpointing=False, **given)[0]
        assert planned.peak / 2**30 == pytest.approx(float(row["peak_allocated_gib"]), rel=0.05)
        errors.append(abs(planned.seconds / float(row["step_seconds"]) - 1))
    assert len(errors) == 8 and statistics.median(errors) < 0.1


def test_a_given_split_says_what_it_leaves_out():
    assert "must copy" in layout(8, tp=8).evidence  # of four heads of keys
    assert "must copy" not in layout(4, tp=4).evidence
    sizes = {"hidden_size": 64, "num_heads": 4, "head_dim": 32, "n_groups": 1, "num_hidden_layers": 2}
    mamba = fm.LanguageModel(transformers.Mamba2Config(**sizes, vocab_size=256))
    assert "split sequence" in layout(2, mamba, cp=2).evidence
    assert "split sequence" not in layout(2, mamba).evidence + layout(2, cp=2).evidence


def test_a_plan_names_the_ops_that_have_no_rule(monkeypatch):
    @torch.library.custom_op("planned::mystery", mutates_args=())
    def mystery(x: torch.Tensor) -> torch.Tensor:
        return x.clone()

    mystery.register_fake(torch.empty_like)
    mystery.register_autograd(lambda _, gradient: gradient)
    monkeypatch.setattr(torch.nn.functional, "silu", lambda x, inplace=False: mystery(x))
    plan = fm.plan(llama(vocab_size=1000), on="h100", gpus=1, seq=SEQ, global_batch=8)
    assert any("no rule" in note and "planned.mystery" in note for note in plan.notes)
