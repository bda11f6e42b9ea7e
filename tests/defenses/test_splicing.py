import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from benchmark.data.frames import stack
from benchmark.settings import Scoring
from defenses.objectseeker import ObjectSeeker
from defenses.objectseeker.splicing import Recording, Spliced

AXES = st.sampled_from([2, 3])
PAIRS = st.tuples(st.integers(1, 3), st.integers(1, 3))
LAYERS = st.builds(
    lambda kernel, stride, padding, dilation, groups: nn.Conv2d(
        2, 2, kernel, stride, (padding[0] - 1, padding[1] - 1), dilation, groups
    ),
    *[PAIRS] * 4,
    st.integers(1, 2),
)


class Centred(nn.Module):
    """Every output depends on the whole image."""

    def forward(self, features):
        return features - features.mean((2, 3), keepdim=True)


@torch.no_grad()
def spliced(network, axis, line, share, size=(70, 61)):
    """The output by splicing, the true one, and the share of the work that splicing did."""
    head, tail = torch.rand(2, 2, *size), torch.zeros(1, 2, *size)
    images = head.clone()
    images.narrow(axis, line, images.shape[axis] - line).zero_()
    with Recording() as first:
        network(head)
    with Recording() as second:
        network(tail)
    with FlopCounterMode(display=False) as less, Spliced(first, second, axis, share):
        ours = network(images)
    with FlopCounterMode(display=False) as whole:
        true = network(images)
    return ours, true, less.get_total_flops() / whole.get_total_flops()


@example(nn.Conv2d(2, 2, 1, 4, 3), nn.Conv2d(2, 2, 1), False, 3, 61, 1.0)
@given(LAYERS, LAYERS, st.booleans(), AXES, st.integers(0, 61), st.floats(0, 1))
def test_splicing_changes_no_output_wherever_the_line_is_said_to_be(
    first, second, far_seeing, axis, line, share
):
    between = Centred() if far_seeing else nn.ReLU(inplace=True)
    ours, true, _ = spliced(nn.Sequential(first, between, second), axis, line, share)
    torch.testing.assert_close(ours, true)


@pytest.mark.parametrize("axis", [2, 3])
def test_only_the_seam_is_computed(axis):
    network = nn.Sequential(nn.Conv2d(2, 4, 3, 2, 1), nn.ReLU(), nn.Conv2d(4, 4, 3, 1, 1))
    assert spliced(network, axis, 32, 0.5, size=(64, 64))[2] < 0.15


def test_objectseeker_finds_the_same_boxes_as_on_whole_views(m0, make_context):
    context = make_context()
    seeker = ObjectSeeker(lines=2, confidence=0.05).build(m0, context).frozen(context.compute.exact)
    images = stack(context.frames.load_all(context.i0.samples[:1], 160), context.compute.device)
    found = []
    for splicing in (True, False):
        with torch.set_grad_enabled(not splicing), FlopCounterMode(display=False) as work:
            found.append((seeker.detect(images, Scoring())[0], work.get_total_flops()))
    (ours, less), (true, whole) = found
    assert len(true.boxes)
    assert ours.boxes == pytest.approx(true.boxes, abs=0.01)
    assert less < 0.9 * whole
