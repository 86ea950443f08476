"""Graphs replay, and a device without them refuses to pretend."""

import torch

from anyzero.errors import AcceleratorError
from anyzero.tools.conformance.check import Checks
from anyzero.tools.conformance.expectations import Failure, expect, expect_equal, skip_unless
from anyzero.tools.conformance.subject import Subject
from anyzero.tools.conformance.tensors import expect_close

checks = Checks("graphs", needs="devices.placement devices.synchronize")


@checks.add("declaration", "is_graph_capture_supported graph_class create_graph")
def declaration(subject: Subject) -> None:
    accelerator = subject.accelerator
    supported, graph = accelerator.is_graph_capture_supported(), accelerator.create_graph()
    problem = f"returned {supported}, but create_graph returned {graph!r}"
    expect("is_graph_capture_supported", supported == (graph is not None), problem)
    graph_class = accelerator.graph_class()
    expect("graph_class", supported or not graph_class, "returned a class, with no graph capture")
    expect_equal("is_current_stream_capturing", accelerator.is_current_stream_capturing(), False)
    if supported:
        return
    with accelerator.capture_to_graph(graph):
        doubled = subject.put(torch.ones(3)) * 2
    expect_close("capture_to_graph", "work done with no graph", doubled, torch.full([3], 2.0))
    try:
        accelerator.replay_graph(graph)
    except AcceleratorError:
        return
    raise Failure("replay_graph", "did nothing with no graph; it must raise AcceleratorError")


@checks.add(
    "replay", "capture_to_graph replay_graph is_current_stream_capturing", "graphs.declaration"
)
def replay(subject: Subject) -> None:
    accelerator = subject.accelerator
    skip_unless(accelerator.is_graph_capture_supported(), "the device has no graphs")
    source = subject.put(torch.zeros(1001))
    result = (source * 2).neg_()  # loads the kernels, which a capture may not do
    subject.unwatched.synchronize()
    graph = accelerator.create_graph()
    with accelerator.capture_to_graph(graph):
        result.copy_((source * 2).neg_())
        was_capturing = accelerator.is_current_stream_capturing()
        subject.focus("capture_to_graph")
    subject.expect_no_faults("capture_to_graph")
    expect("is_current_stream_capturing", was_capturing, "was false during a capture")
    still = accelerator.is_current_stream_capturing()
    expect("is_current_stream_capturing", not still, "stayed true after a capture")
    for _ in range(2):
        values = torch.randn(1001)
        source.copy_(values)
        accelerator.replay_graph(graph)
        expect_close("replay_graph", "the output for a new input", result, -2 * values)
