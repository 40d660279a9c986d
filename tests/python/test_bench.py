"""`raggedmm bench`."""

import json
import re
from xml.etree import ElementTree

import pytest
import raggedmm
import torch
from raggedmm.bench import (
    alternatives,
    block,
    contenders,
    fp8_training,
    layer_contenders,
    quantized,
    training,
    workloads,
)
from raggedmm.bench.measure import Comparison, Result, WrongResultError, summarise
from raggedmm.bench.report import new_console, print_comparisons, write_chart
from raggedmm.bench.workloads import Case, LayerCase
from raggedmm.cli import main

SHAPE = ["bench", "--shape", "64", "32", "--sizes", "5", "0", "130", "--rounds", "1"]
LAYER = ["bench", "--layer", "4", "2", "32", "16", "--tokens", "24", "--rounds", "1"]
GOOD_ENTRY = {"layer": "mine", "regime": "batch", "hidden": 32, "intermediate": 16, "group_sizes": [3, 0]}


def off_by_one_element(operands):
    def run():
        result = contenders.peers(operands.offs.device)["torch"](operands).run()
        result[-1, -1] += 1
        return result

    return contenders.Contender(run)


@pytest.mark.slow
def test_it_prints_a_table_and_writes_json_and_a_chart(device, tmp_path, capsys):
    report, chart = tmp_path / "report.json", tmp_path / "chart.png"
    assert main([*SHAPE, "--device", device, "--json", str(report), "--chart", str(chart)]) == 0
    assert re.search(r"N=64 K=32 +[\d.,]+ +[\d.e-]+ +\d+% .* \d+\.\d{3}x", capsys.readouterr().out)
    results = json.loads(report.read_text())["results"]
    assert [result["case"]["work"] for result in results] == list(workloads.WORKS)
    for result in results:
        ours = result["seconds"].pop("raggedmm")
        assert "torch" in result["seconds"]
        assert result["speedup"] == pytest.approx(min(result["seconds"].values()) / ours)
    assert chart.read_bytes().startswith(b"\x89PNG")


@pytest.mark.gpu
@pytest.mark.slow
def test_the_host_suite_times_each_call_beside_its_peer(tmp_path):
    assert main(["bench", "--suite", "host", "--rounds", "1", "--json", str(tmp_path / "host.json")]) == 0
    seconds = {
        each["name"]: each["seconds"]
        for each in json.loads((tmp_path / "host.json").read_text())["comparisons"]
    }
    for name in ("grouped_mm from Python", "The same, recording a gradient"):
        assert seconds[name].keys() == {"raggedmm", "torch"}
    for name in ("load_data_ptrs_on_device,", "grouped_mm, list of", "grouped_mm_list,"):
        assert {f"{name} {length}" for length in (64, 640, 6400)} <= seconds.keys()


@pytest.mark.slow
def test_each_quantized_comparison_checks_and_times_its_contenders(device):
    device = torch.device(device)
    workload = workloads.routed(workloads.SMALL_LAYER, "batch", 64, 0.5)
    case = next(workload.cases(["forward"]))
    for seconds, names in [
        (quantized.block_fp8(case, device, 1), set()),
        (quantized.row_fp8(case, device, 1), {"torch"} if device.type == "cuda" else set()),
        (quantized.weights_only("nvfp4", case, device, 1), {"not prepared", "raggedmm in BF16"}),
        (quantized.fp8_layer(workload.layer_case("layer_forward"), device, 1), {"raggedmm in BF16"}),
        *[(each.seconds, {"a copy"}) for each in quantized.quantizing(device, 1, (64, 256))],
    ]:
        assert names | {"raggedmm"} <= seconds.keys()
        assert min(seconds.values()) > 0


@pytest.mark.parametrize(
    ("measure", "work", "name"),
    [
        (alternatives.forward_forms, "forward", "a bias"),
        (alternatives.slab_forms, "forward", "column-major slabs"),
        (alternatives.gradient_forms, "weight_grad", "accumulated in FP32"),
        (alternatives.overrides, "forward", "dynamic schedule"),
    ],
)
@pytest.mark.slow
def test_each_alternative_is_checked_and_timed(device, monkeypatch, measure, work, name):
    arguments = (Case("small", "train", work, 64, 32, (5, 0, 130)), torch.bfloat16, torch.device(device), 1)
    assert measure(*arguments)[name] > 0
    monkeypatch.setattr(contenders, "ours", off_by_one_element)
    with pytest.raises(WrongResultError, match="small, train"):
        measure(*arguments)


def test_a_wrong_quantized_result_stops_the_run(monkeypatch):
    right = raggedmm.grouped_mm
    monkeypatch.setattr(
        raggedmm, "grouped_mm", lambda *arguments, **keywords: right(*arguments, **keywords) * 1.25
    )
    with pytest.raises(WrongResultError, match="mxfp4"):
        quantized.weights_only(
            "mxfp4", Case("small", "batch", "forward", 64, 64, (3, 9)), torch.device("cpu"), 1
        )


def test_a_wrong_result_stops_the_run(monkeypatch, capsys):
    monkeypatch.setattr(contenders, "ours", off_by_one_element)
    assert main([*SHAPE, "--device", "cpu"]) == 1
    assert "raggedmm's result is wrong" in capsys.readouterr().out


@pytest.mark.slow
def test_a_whole_layer_is_timed_beside_transformers(device, tmp_path):
    report = tmp_path / "report.json"
    works = ["--work", "layer_forward", "--work", "layer_step"]
    assert main([*LAYER, *works, "--device", device, "--json", str(report)]) == 0
    results = json.loads(report.read_text())["results"]
    assert [result["case"]["work"] for result in results] == list(workloads.LAYER_WORKS)
    assert all({"raggedmm", "Transformers"} <= set(result["seconds"]) for result in results)


@pytest.mark.parametrize("work", workloads.LAYER_WORKS)
def test_a_layer_with_one_wrong_row_stops_the_run(monkeypatch, capsys, work):
    def with_a_wrong_row(operands, ours=layer_contenders.ours):
        out = ours(operands)(0)
        without_last = out * (torch.arange(len(out)) < len(out) - 1)[:, None]
        # In a step, the output is right and only the gradients are wrong.
        return lambda turn: without_last + (out - without_last).detach() * operands.case.is_step

    monkeypatch.setattr(layer_contenders, "ours", with_a_wrong_row)
    assert main([*LAYER, "--work", work, "--device", "cpu"]) == 1
    assert "raggedmm's result is wrong" in capsys.readouterr().out


def test_a_layer_s_floor_counts_active_weights_and_a_step_as_three_passes():
    forward, step = (LayerCase("", "", work, 10, 4, (3, 0, 3), True, 2) for work in workloads.LAYER_WORKS)
    assert (forward.flops, forward.least_elements) == (2 * 6 * 120, 2 * 120)
    assert (step.flops, step.least_elements) == (3 * forward.flops, 3 * forward.least_elements)


def test_the_standard_suite_has_six_layers_in_three_regimes():
    suite = workloads.standard_workloads()
    assert len({(workload.layer, workload.regime) for workload in suite}) == len(suite) == 18


def test_routing_sends_every_token_to_top_k_experts_and_follows_the_skew():
    layer = workloads.Layer("layer", 16, 4, 8, 8)
    uniform, skewed = (workloads.routed(layer, "train", 4000, skew).sizes for skew in (0, 1.5))
    assert sum(uniform) == sum(skewed) == 16000
    assert max(uniform) < 1200 < 2000 < max(skewed) <= 4000


def test_the_floor_counts_only_active_weights_but_every_gradient():
    forward, gradient = (Case("", "", work, 10, 20, (3, 0)) for work in ("forward", "weight_grad"))
    assert (forward.flops, forward.least_elements, gradient.least_elements) == (1200, 290, 490)


def test_summaries_take_the_best_peer_case_by_case():
    case = Case("", "train", "forward", 1, 1, (1,))
    times = [{"raggedmm": 1, "a": 2, "b": 9}, {"raggedmm": 1, "a": 9, "b": 8}]
    (summary,) = summarise([Result(case, seconds, 0.5, {}) for seconds in times])
    assert (summary.speedup, summary.worst_speedup, summary.share_of_floor["raggedmm"]) == pytest.approx(
        (4, 2, 0.5)
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_user_s_workloads(tmp_path, encoding):
    path = tmp_path / "mine.json"
    path.write_text(json.dumps([GOOD_ENTRY | {"regime": " Batch"}]), encoding=encoding)
    assert workloads.read_workloads(path) == [workloads.Workload("mine", "batch", 32, 16, (3, 0))]


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ("[1,", [], "is not JSON"),
        ([{}], [], "entry 0: layer is missing, expected a name"),
        pytest.param("[" * 100_000, [], "is nested too deeply", id="deep"),
        ([GOOD_ENTRY | {"top_k": "two"}], [], "top_k is 'two', expected a whole number"),
        ([GOOD_ENTRY | {"top_k": 1.5}], [], "top_k is 1.5, expected a whole number"),
        ([GOOD_ENTRY | {"top_k": True}], [], "top_k is True, expected a whole number"),
        ([GOOD_ENTRY | {"gated": "no"}], [], "gated is 'no', expected true or false"),
        ([GOOD_ENTRY | {"hidden": 10**30}], [], f"K is {10**30}, expected at most 2147482624"),
        ([GOOD_ENTRY | {"hidden": 2**30, "intermediate": 2**20}], [], "expected sizes that fit in the"),
        ("{}", [], "holds a dict, expected a list of workloads"),
        (
            [GOOD_ENTRY, GOOD_ENTRY | {"hidden": "32"}],
            [],
            "entry 1: hidden is '32', expected a positive integer",
        ),
        (
            [GOOD_ENTRY | {"group_sizes": [3, -1]}],
            [],
            "group_sizes is [3, -1], expected a list of row counts",
        ),
        ([GOOD_ENTRY], ["--regime", "train"], "no workload is left to run"),
        ([GOOD_ENTRY], ["--sizes", "3"], "--shape and --sizes go together"),
        ([GOOD_ENTRY], ["--skew", "1"], "--tokens and --skew need --layer"),
        ([GOOD_ENTRY], ["--json", "/no/such/folder/x.json"], "expected a file in a folder that exists"),
        ([GOOD_ENTRY], ["--chart", "chart.txt"], "expected a name that ends in .png or .svg"),
    ],
)
def test_bad_requests(tmp_path, capsys, content, flags, message):
    path = tmp_path / "mine.json"
    path.write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--workloads", str(path), *flags])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags",
    [
        "--shape 8 8 --sizes 3000000000",
        "--shape 2000000000 2000000000 --sizes 1",
        f"--layer 8 2 16 {10**25} --tokens 4",
        f"--layer {10**12} 2 16 16",
        f"--layer 8 2 16 16 --tokens {10**25}",
        "--layer 100000 1 16 16 --tokens 2000000000",
        "--layer 8 2 1000000000 1000000 --tokens 4 --work layer_step",
    ],
)
def test_sizes_that_are_too_large(flags, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *flags.split()])
    assert "expected" in capsys.readouterr().err


@pytest.mark.parametrize("top_k", [2, "2", 2.0, " 2 "])
def test_a_top_k_counts_however_it_is_written(tmp_path, top_k):
    path = tmp_path / "mine.json"
    path.write_text(json.dumps([GOOD_ENTRY | {"group_sizes": [3, 1], "top_k": top_k, "gated": False}]))
    assert workloads.read_workloads(path) == [workloads.Workload("mine", "batch", 32, 16, (3, 1), False, 2)]


def test_what_has_no_effect_is_pointed_out(tmp_path):
    path, notes = tmp_path / "mine.json", []
    path.write_text(json.dumps([GOOD_ENTRY | {"topk": 3}, GOOD_ENTRY | {"top_k": 2}, GOOD_ENTRY]))
    assert [each.top_k for each in workloads.read_workloads(path, notes.append)] == [1, 1, 1]
    assert len(notes) == 2
    assert "entry 0: ['topk'] mean nothing" in notes[0]
    assert "entry 1: top_k is 2, which does not fit" in notes[1]


def test_the_chart_has_every_contender(tmp_path):
    seconds = {"raggedmm": 1} | {f"peer {index}": 2 for index in range(12)}
    summaries = summarise([Result(Case("", "train", "forward", 1, 1, (1,)), seconds, 0.5, {})])
    write_chart(tmp_path / "chart.svg", "title", summaries)
    assert set(seconds) <= set(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())


@pytest.mark.parametrize("name", ["Prefill [FP8]", "[/b] :smile:", r"a$\foo$", "a & <b>"])
def test_names_stay_as_they_were_typed(tmp_path, capsys, name):
    path, chart = tmp_path / "mine.json", tmp_path / "chart.svg"
    path.write_text(json.dumps([GOOD_ENTRY | {"layer": f"{name}\x1b", "regime": name}]))
    assert (
        main(["bench", "--device", "cpu", "--rounds", "1", "--workloads", str(path), "--chart", str(chart)])
        == 0
    )
    printed = capsys.readouterr().out
    assert f"Forward, {name}" in printed
    assert rf"{name}\x1b up" in printed
    assert f"Forward, {name}" in ElementTree.parse(chart).getroot().itertext()


@pytest.mark.parametrize(
    "flags", ["--json mine.json", "--json ./link.svg", "--chart link.svg", "--json a.svg --chart a.svg"]
)
def test_no_output_replaces_the_input_or_another_output(tmp_path, monkeypatch, capsys, flags):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.json").write_text(json.dumps([GOOD_ENTRY]))
    (tmp_path / "link.svg").hardlink_to("mine.json")
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "--workloads", "mine.json", *flags.split()])
    assert "expected another file than that of" in capsys.readouterr().err
    assert json.loads((tmp_path / "mine.json").read_text()) == [GOOD_ENTRY]


def test_it_says_when_it_runs_on_the_cpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main([*SHAPE, "--work", "forward"]) == 0
    assert "Running on the CPU, because PyTorch finds no GPU" in capsys.readouterr().out


TRAINING = {
    "step into BF16": (training.accumulating_step, torch.bfloat16),
    "step into FP32": (training.accumulating_step, torch.float32),
    "product": (training.accumulating_product, torch.float32),
    "LoRA": (training.lora_step,),
    "frozen": (training.frozen_step, "mxfp4"),
    "FP8 step": (fp8_training.fp8_step,),
    "FP8 product": (fp8_training.weight_gradient,),
}


@pytest.mark.parametrize("name", TRAINING)
def test_each_training_comparison_checks_and_times_its_contenders(name, device, monkeypatch):
    workload = workloads.routed(workloads.SMALL_LAYER, "batch", 64, 0.5)
    case = next(workload.cases(["weight_grad"])) if "product" in name else workload.layer_case("layer_step")
    measure, *kind = TRAINING[name]
    seconds = measure(case, *kind, torch.device(device), 1)
    assert len(seconds) >= 2
    assert min(seconds.values()) > 0

    layer, product = raggedmm.moe_experts, raggedmm.grouped_mm

    def wrong_layer(x, ids, weights, gate_up, down, **keywords):
        is_ours = keywords or isinstance(down, raggedmm.QuantizedTensor)
        return layer(x, ids, weights, gate_up, down, **keywords) * (1.3 if is_ours else 1)

    monkeypatch.setattr(raggedmm, "moe_experts", wrong_layer)
    monkeypatch.setattr(raggedmm, "grouped_mm", lambda *given, **named: 1.2 * product(*given, **named))
    with pytest.raises(WrongResultError):
        measure(case, *kind, torch.device(device), 1)


def test_the_training_suite_has_six_layers_at_each_size_and_a_table_of_memory(capsys):
    for tokens in (8192, 2048, 512):
        assert [each.layer_case("layer_step").tokens for each in training._workloads_of(tokens)] == [
            tokens
        ] * 6
    comparisons = [
        Comparison("timed", {"raggedmm": 1e-3}),
        Comparison("weighed", {}, {"raggedmm": 3 * 2**20}),
    ]
    print_comparisons(new_console(), "Steps", comparisons)
    assert re.search(r"(?s)timed +1,000.0.*Peak memory, MiB.*weighed +3", capsys.readouterr().out)


@pytest.mark.gpu
def test_the_peak_of_a_step_holds_its_pre_activations():
    case = workloads.routed(workloads.SMALL_LAYER, "batch", 512, 0.5).layer_case("layer_step")
    assert min(training.qlora_memory(case, torch.device("cuda")).values()) > 1024 * 256 * 2


@pytest.mark.slow
def test_the_block_suite_sweeps_each_format_and_draws_it(tmp_path, capsys):
    report, chart = tmp_path / "report.json", tmp_path / "chart.png"
    flags = ["--device", "cpu", "--rounds", "1", "--json", str(report), "--chart", str(chart)]
    assert main(["bench", "--suite", "block", *flags]) == 0
    assert re.search(r"(?s)Share of the floor.*MXFP4, 4 .*MXFP4, 1 +[\d.]+x", capsys.readouterr().out)
    points = json.loads(report.read_text())["points"]
    assert [(each["format"], each["tokens"]) for each in points] == [
        (format, tokens) for format in ("BF16", "Block FP8", "MXFP4") for tokens in (1, 2, 4)
    ]
    for point in points:
        assert (block.PEER in point["seconds"]) == (point["tokens"] == 1)
        assert point["floors"][block.BLOCK] > point["floors"][block.LAYER]
    assert chart.read_bytes().startswith(b"\x89PNG")


def test_a_wrong_block_ends_the_run(monkeypatch, capsys):
    def without_the_shared_expert(*arguments, shared, shared_gate, **keywords):
        return whole(*arguments, **keywords)

    whole = raggedmm.moe_block
    monkeypatch.setattr(raggedmm, "moe_block", without_the_shared_expert)
    assert main(["bench", "--suite", "block", "--device", "cpu", "--tokens", "2", "--rounds", "1"]) == 1
    assert "small, BF16, 2 tokens: the block is wrong" in capsys.readouterr().out


def test_a_batch_that_is_slower_than_a_larger_one_is_named():
    def point(format, tokens, seconds):
        return block.Point("mine", format, tokens, {block.LAYER: tokens, block.BLOCK: seconds}, {}, 0)

    points = [point("BF16", 1, 5), point("BF16", 2, 9), point("BF16", 4, 8), point("MXFP4", 8, 1)]
    assert list(block.inversions(points)) == [(block.BLOCK, points[1], points[2])]
