"""What no change may take from a node."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from remediate.model import PciDevice, Snapshot
from remediate.planning.invariants import Invariants


def server(groups=(1, 2, 3), first_bus=1, vfio=(2,), **changes):
    """A GPU below each root port, in the given IOMMU groups. Those at the `vfio` places are a VM's."""
    devices = []
    for place, group in enumerate(groups):
        port = PciDevice(address=f"0000:00:{place + 1:02x}.0", class_code="060400", iommu_group=100 + place)
        gpu = PciDevice(
            address=f"0000:{first_bus + place:02x}:00.0",
            id="10de:2230",
            class_code="030000",
            parent=port.address,
            driver="vfio-pci" if place in vfio else "nvidia",
            iommu_group=group,
        )
        devices += [port, gpu]
    fields = {
        "devices": devices,
        "iommu": {"units": ["ivhd0"], "interrupt_remapping": True},
        "driver": {"loaded": "550.90.07"},
        "nvml": {"state": "ok", "gpus": [{"address": d.address} for d in devices if d.driver == "nvidia"]},
    }
    return Snapshot.model_validate({**fields, **changes})


def loss(before, after, may_split=False):
    return Invariants.of(before, ()).loss(after, (), may_split)


@pytest.mark.parametrize(
    ("after", "lost"),
    [
        (server(groups=(1, 2)), "only 2 of 3 GPUs are left"),
        (server(driver={}), "the NVIDIA driver no longer loads"),
        (server(nvml={"state": "ok", "gpus": [{}]}), "the driver sees only 1 of 2 GPUs"),
        (server(iommu={}), "the IOMMU is off"),
        (server(iommu={"units": ["ivhd0"]}), "interrupt remapping is off, and VFIO needs it"),
        (
            server(groups=(1, 3, 3)),
            "the IOMMU group of the passed-through device at 0000:00:03.0/00.0 has changed",
        ),
        (server(groups=(1, 1, 3)), None),
        (server(vfio=(1, 2)), None),
    ],
)
def test_each_loss_is_named(after, lost):
    assert loss(server(), after) == lost


def test_what_the_node_never_had_is_not_lost():
    bare = server(iommu={}, driver={}, nvml={})
    assert loss(bare, bare) is None


def test_a_vms_group_may_shrink_only_where_splitting_was_asked_for():
    merged, split = server(groups=(1, 3, 3)), server()
    assert loss(merged, split) is not None
    assert loss(merged, split, may_split=True) is None
    assert loss(split, merged, may_split=True) is not None


GROUPS = st.lists(st.integers(0, 3), min_size=4, max_size=4)
VFIO = st.sets(st.integers(0, 3))


@given(GROUPS, VFIO, st.integers(1, 200), st.integers(0, 50))
def test_renumbered_buses_and_groups_are_no_loss(groups, vfio, first_bus, shift):
    renumbered = server([group + shift for group in groups], first_bus, vfio)
    assert loss(server(groups, vfio=vfio), renumbered) is None


@given(GROUPS, GROUPS, VFIO)
def test_a_loss_is_exactly_a_change_of_company_for_a_vms_device(before, after, vfio):
    def company(groups):
        return [{other for other in range(4) if groups[other] == groups[place]} for place in sorted(vfio)]

    lost = loss(server(before, vfio=vfio), server(after, vfio=vfio))
    assert (lost is None) == (company(before) == company(after))
