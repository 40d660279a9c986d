"""swizzle_scales and transform_and_load_data_ptrs_on_device."""

import itertools
import re

import pytest
import raggedmm
import torch
from harness import size_arguments, spans
from layer_harness import poison_free_memory
from quantized_harness import E4M3, E8M0, amid_nan
from raggedmm import swizzle_scales, transform_and_load_data_ptrs_on_device
from test_layer_gpu import kernels_of

SHAPES = [(300, 13), (1, 1), (128, 4), (0, 3), (160, 5), (7, 0), (129, 90)]


def scales(*shape):
    return torch.randint(1, 255, shape, dtype=torch.uint8)


def swizzled(scale):
    rows, columns = scale.shape
    padded = torch.nn.functional.pad(scale.cpu(), (0, -columns % 4, 0, -rows % 128))
    return padded.view(len(padded) // 128, 4, 32, padded.shape[1] // 4, 4).permute(0, 3, 2, 1, 4).flatten()


def test_the_published_example(device):
    scale = torch.zeros(300, 13, dtype=torch.uint8, device=device)
    scale[200, 5] = 1
    result = swizzle_scales(scale)
    assert (result.shape, result.nonzero().item()) == ((6144,), 2697)


@pytest.mark.parametrize("dtype", [torch.uint8, E8M0, E4M3])
def test_whole_matrices_with_any_strides_get_zero_padding(dtype, device):
    for shape, is_transposed in itertools.product(SHAPES, [False, True]):
        scale = scales(3, *shape)
        source = (
            amid_nan(scale.mT, device, 3, 1).mT if is_transposed else amid_nan(scale, device, 3, 1)
        ).view(dtype)
        poison_free_memory(device)
        stacked, single = swizzle_scales(source), swizzle_scales(source[1])
        assert stacked.dtype == single.dtype == dtype
        assert stacked.view(torch.uint8).cpu().equal(torch.stack([swizzled(each) for each in scale]))
        assert single.view(torch.uint8).cpu().equal(swizzled(scale[1]))


def by_groups(scale, sizes):
    block = 512 * -(-scale.shape[1] // 4)
    expected = torch.zeros((-(-len(scale) // 128) + len(sizes) - 1) * block, dtype=torch.uint8)
    for group, (start, end) in enumerate(spans(sizes)):
        own = swizzled(scale[start:end])
        expected[(start // 128 + group) * block :][: len(own)] = own
    return expected


@pytest.mark.parametrize("kind", ["offs", "offs int64", "offs strided", "offs list"])
def test_each_group_starts_at_its_own_block(kind, device):
    many = [[group % 3 % 2 for group in range(groups)] for groups in (33, 1025, 4097)]
    for sizes, spare in itertools.product(
        [[32, 160], [0, 127, 0, 1, 300, 128, 0], [256], [0], *many], [0, 200]
    ):
        scale = scales(sum(sizes) + spare, 5)
        poison_free_memory(device)
        assert (
            swizzle_scales(scale.to(device), **size_arguments(sizes, kind, device))
            .cpu()
            .equal(by_groups(scale, sizes))
        )


@pytest.mark.gpu
def test_bad_offsets_are_clamped_and_reported():
    scale = scales(300, 5)
    actual = swizzle_scales(scale.cuda(), offs=torch.tensor([130, 4, 999, -1], device="cuda"))
    assert actual.cpu().equal(by_groups(scale, [130, 0, 170, 0]))
    with pytest.raises(RuntimeError, match="offs decreased or left the tensor"):
        raggedmm.raise_device_errors()


def assert_transformed(pointers, buffer, matrices):
    expected = [swizzled(each) for each in matrices]
    assert (pointers.dtype, buffer.dtype, pointers.device) == (torch.int64, torch.uint8, buffer.device)
    assert buffer.cpu().equal(torch.cat(expected))
    assert (pointers - buffer.data_ptr()).tolist() == [start for start, _ in spans(map(len, expected))]


@pytest.mark.parametrize("count", [1, 7, 96, 97, 800, 1025])
@pytest.mark.parametrize("transform", ["mxfp8_rowwise", "mxfp8_columnwise", "nvfp4"])
def test_each_matrix_of_a_list_has_its_own_shape(transform, count, device):
    matrices = [scales(*shape) for shape in itertools.islice(itertools.cycle(SHAPES), count)]
    dtypes = itertools.cycle([torch.uint8, E4M3 if transform == "nvfp4" else E8M0])
    tensors = [
        amid_nan(each.mT if "column" in transform else each, device, 1, 1).view(next(dtypes))
        for each in matrices
    ]
    poison_free_memory(device)
    assert_transformed(*transform_and_load_data_ptrs_on_device(transform, tensors), matrices)


@pytest.mark.gpu
def test_a_graph_reads_the_scales_and_the_offsets_anew():
    tensors = [scales(*shape).cuda() for shape in SHAPES]
    offs = torch.zeros(2, dtype=torch.int32, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = transform_and_load_data_ptrs_on_device("nvfp4", tensors)
        grouped = swizzle_scales(tensors[0], offs=offs)
    transform_and_load_data_ptrs_on_device("nvfp4", tensors[::-1])
    for first in (1, 200):
        for each in tensors:
            each.random_()
        offs.copy_(torch.tensor([first, 300]))
        graph.replay()
        assert_transformed(*results, tensors)
        assert grouped.cpu().equal(by_groups(tensors[0], [first, 300 - first]))


@pytest.mark.gpu
@pytest.mark.slow
def test_hundreds_of_tensors_take_one_launch():
    tensors = [scales(9, 5).cuda()] * 800
    assert len(kernels_of(lambda: transform_and_load_data_ptrs_on_device("nvfp4", tensors))) == 1


@pytest.mark.parametrize(
    ("transform", "tensors", "error", "message"),
    [
        ("mxfp8", [scales(1, 1)], ValueError, "transform is 'mxfp8', expected one of ('mxfp8_rowwise', "),
        ("nvfp4", [], ValueError, "tensors is empty"),
        ("nvfp4", [scales(1, 1), None], TypeError, "tensors[1] is NoneType, expected a Tensor"),
        ("nvfp4", [scales(1, 1), scales(4)], ValueError, "tensors[1] has 1 dimensions, expected 2"),
        (
            "nvfp4",
            [scales(1, 1).view(E8M0)],
            ValueError,
            "tensors[0] has dtype float8_e8m0fnu, expected uint8 or float8_e4m3fn",
        ),
        (
            "mxfp8_rowwise",
            [scales(1, 1), torch.ones(1, 1)],
            ValueError,
            "tensors[1] has dtype float32, expected uint8 or",
        ),
    ],
)
def test_a_bad_list_gets_a_message(transform, tensors, error, message):
    with pytest.raises(error, match=re.escape(message)):
        transform_and_load_data_ptrs_on_device(transform, tensors)


@pytest.mark.parametrize(
    ("scale", "offs", "message"),
    [
        (torch.ones(2, 2), None, "scale has dtype float32, expected uint8 or"),
        (scales(2, 2, 2), [1], "scale has 3 dimensions, expected 2"),
        (scales(2, 2), [1, 3], "offs[1] is 3, expected 1 to 2"),
    ],
)
def test_bad_scales_get_a_message(scale, offs, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        swizzle_scales(scale, offs=offs)
