"""Naming, selecting and waiting for devices."""

import os

import torch

from anyzero.hal.plugins.selection import selected_backend
from anyzero.tools.conformance.check import Checks
from anyzero.tools.conformance.expectations import expect, expect_equal, skip_unless
from anyzero.tools.conformance.subject import Subject
from anyzero.tools.conformance.tensors import expect_close, expect_on

checks = Checks("devices")


@checks.add("placement", "current_device_name on_accelerator")
def placement(subject: Subject) -> str:
    accelerator, values = subject.accelerator, torch.randn(1001)
    name = accelerator.current_device_name()
    placed = values.to(name, copy=True)
    expect_close("current_device_name", "a round trip to the device", placed, values)
    expect_close("current_device_name", "a sum on the device", placed + placed, 2 * values)
    for tensor, wanted in (
        (placed, True),
        (values, placed.is_cpu),
        (torch.empty(1, device="meta"), False),
    ):
        found = accelerator.on_accelerator(tensor)
        expect_equal("on_accelerator", found, wanted, f"for a tensor on {tensor.device}, returned")
    return name


@checks.add("count", "device_count is_available")
def device_count(subject: Subject) -> None:
    probed, count = selected_backend().count_devices(), subject.accelerator.device_count()
    expect("device_count", count == probed, f"returned {count}, but the plugin counts {probed}")
    expect_equal("is_available", subject.accelerator.is_available(), True)


@checks.add("names", "device_name device current_device")
def names(subject: Subject) -> None:
    accelerator, kind = subject.accelerator, subject.device.type
    expect_equal("device_name", accelerator.device_name(), kind, "without an index, returned")
    for index in range(subject.unwatched.device_count()):
        name = accelerator.device_name(index)
        expect("device_name", name in (kind, f"{kind}:{index}"), f"calls device {index} {name!r}")
        expect_equal("device", accelerator.device(index), torch.device(name))
    expect_equal("current_device", accelerator.current_device(), 0, "after set_device(0), returned")
    expect_on("device", torch.ones(1, device=accelerator.device(0)), subject.device)


@checks.add("selection", "set_device ranks_can_share_device", on_all_ranks=True)
def selection(subject: Subject) -> None:
    # Each rank selects only its own, because some vendors allow a process one device.
    accelerator = subject.accelerator
    can_share = accelerator.ranks_can_share_device()
    expect("ranks_can_share_device", isinstance(can_share, bool), f"returned {can_share!r}")
    accelerator.set_device(wanted := subject.device_index)
    current = subject.unwatched.current_device()
    expect("set_device", current == wanted, f"asked for {wanted}, left device {current}")
    expect_on("set_device", torch.ones(1, device=subject.device.type), subject.device)
    mine = subject.put(torch.full([1001], float(subject.rank)))
    subject.exchange("written")
    wanted_values = torch.full([1001], float(subject.rank))
    expect_close("ranks_can_share_device", "this rank's own tensor", mine, wanted_values)


@checks.add("synchronize", "synchronize")
def synchronize(subject: Subject) -> None:
    for arguments in ((), (0,)):
        values = torch.randn(1 << 18)
        arriving = (subject.put(values) * 2).to("cpu", non_blocking=True)
        subject.accelerator.synchronize(*arguments)
        expect_close("synchronize", "a non-blocking copy, read after it,", arriving, values * 2)


@checks.add("deferred_work", "mark_step lazy_call")
def deferred_work(subject: Subject) -> None:
    values = torch.randn(101)
    pending = subject.put(values).mul_(2)
    subject.accelerator.mark_step()
    expect_close("mark_step", "work on both sides of it", pending.mul_(2), values * 4)
    calls: list[None] = []
    subject.accelerator.lazy_call(lambda: calls.append(None))
    expect_equal("lazy_call", len(calls), 1, "with the device in use, the callback's count was")


@checks.add("environment", "visible_devices_envs export_envs")
def environment(subject: Subject) -> None:
    for member in ("visible_devices_envs", "export_envs"):
        names = getattr(subject.accelerator, member)()
        are_names = isinstance(names, list) and all(str(name).isidentifier() for name in names)
        expect(member, are_names, f"returned {names!r}, and not a list of variables' names")


@checks.add("visibility", "set_visible_devices_envs", "devices.environment")
def visibility(subject: Subject) -> None:
    member, variables = "set_visible_devices_envs", subject.unwatched.visible_devices_envs()
    before, count = dict(os.environ), subject.unwatched.device_count()
    for ids in ([0], list(range(count))):
        given = {"UNRELATED": "kept"}
        subject.accelerator.set_visible_devices_envs(given, ids)
        expect(member, given.pop("UNRELATED", None) == "kept", "changed an unrelated variable")
        expect(member, dict(os.environ) == before, "changed this process's own environment")
        skip_unless(variables, "the backend has no visible-devices variable")
        expect(member, given.keys() & variables, f"set none of {variables}")
        for name in given.keys() & variables:
            is_whole = given[name] and len(given[name].split(",")) == len(ids)
            expect(member, is_whole, f"set {name} to {given[name]!r} for the devices {ids}")


@checks.add("parameters", "prepare_parameter", "devices.placement")
def parameters(subject: Subject) -> None:
    layer = torch.nn.Linear(3, 2)
    weight, values = layer.weight, layer.weight.detach().clone()
    subject.accelerator.prepare_parameter(layer, "weight", weight)
    is_same = layer.weight is weight and weight.requires_grad
    expect("prepare_parameter", is_same, "must leave the module with the same trainable parameter")
    expect_close("prepare_parameter", "the parameter", weight.detach(), values)


@checks.add("faults", "take_faults")
def faults(subject: Subject) -> None:
    subject.put(torch.ones(3)).sum().item()
    found = list(subject.accelerator.take_faults())
    expect_equal("take_faults", found, [], "after faultless work, returned")
