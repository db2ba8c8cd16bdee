"""How bytes fare between a simulated node's GPUs, given its hardware, its kernel and its driver."""

import random
import re
from collections.abc import Iterable
from itertools import combinations, permutations

from remediate.sim.bus import Bus, Function
from remediate.sim.disk import Disk
from remediate.sim.drivers import Drivers
from remediate.sim.gpus import Gpu, Path, Rig, Route
from remediate.sim.machine import Card, CopyFault, Machine
from remediate.sim.nccl import HOST, NVLINK, SWITCH, Nccl
from remediate.sim.nics import NicPath

CLAIMS_P2P_ON_ANY_CARD = ("520.", "545.")
GB_PER_S_PER_NVLINK, DIRECT_GB_PER_S, STAGED_GB_PER_S = 12.5, 25.0, 11.0
SHM_MIB_PER_GPU = 24
SLOWDOWN = 10
INTELS_FAULT = "DMAR: [DMA Write NO_PASID] Request device [{short}] fault addr 0x2200000 [fault reason 0x05]"
AMDS_FAULT = "nvidia {full}: AMD-Vi: Event logged [IO_PAGE_FAULT domain=0x0021 address=0x2200000]"


class FaultModel:
    """Decides what copies, collectives and NVML give in one boot."""

    def __init__(
        self, disk: Disk, machine: Machine, words: list[str], luck: random.Random | None = None
    ) -> None:
        self.disk, self.machine, self._luck = disk, machine, luck or random.Random(0)
        self.bus = Bus(machine, words)
        loaded = re.search(r"  (\d+\.\S+)", disk.read("/proc/driver/nvidia/version") or "")
        self.driver = loaded.group(1) if loaded else None
        self.gpus = self.bus.gpus if self.driver else []
        self._parameters = disk.read("/proc/driver/nvidia/params") or ""

    def offers_p2p(self, first: Function, second: Function) -> bool:
        if self.machine.peerless_card in (self.gpus.index(first), self.gpus.index(second)):
            return False
        if distance_between(first, second) == NVLINK:
            return True
        if self.forced is not None:
            return self.forced & 0x33 == 0x11  # reads and writes
        on_any_card = self.machine.patched_for_p2p or (self.driver or "").startswith(CLAIMS_P2P_ON_ANY_CARD)
        return on_any_card or (card_of(first).has_p2p and card_of(second).has_p2p)

    @property
    def forced(self) -> int | None:
        option = re.search(r'ForceP2P=(\w+)[;"]', self._parameters)
        return int(option[1], 0) if option else None

    def _reachable(self, gpu: Function) -> bool:
        card = card_of(gpu)
        return card.has_p2p or (self.machine.patched_for_p2p and card.bar1_mib >= card.memory_gib << 10)

    def copy_fault(self, source: Function, destination: Function) -> CopyFault | None:
        machine = self.machine
        if machine.bad_card == self.gpus.index(destination):
            return "flip"
        if not self.offers_p2p(source, destination):
            return None
        if machine.stuck_until_reboot:
            return "hang"
        if distance_between(source, destination) == NVLINK:
            return None
        if self.translated(source, destination) and machine.translation_fault:
            return machine.translation_fault
        if not (self._reachable(source) and self._reachable(destination)):
            return "zeros"
        if machine.peer_fault:
            return machine.peer_fault
        is_lost = _is_redirected(source, destination, machine.redirect_fault)
        return "hang" if is_lost and not machine.redirect_spares_copies else None

    @property
    def copies_fail(self) -> bool:
        return any(self.copy_fault(*pair) for pair in permutations(self.gpus, 2))

    @property
    def p2p_fails(self) -> bool:
        """Whether copies fail or crawl, or kernels cannot use their peers' memory."""
        direct = [pair for pair in permutations(self.gpus, 2) if self.offers_p2p(*pair)]
        is_impaired = (self.machine.peer_memory_fault or self._is_slow(*pair) for pair in direct)
        return self.copies_fail or any(is_impaired)

    def _is_slow(self, source: Function, destination: Function) -> bool:
        if distance_between(source, destination) == NVLINK or not self.machine.slow_fault:
            return False
        if self.machine.slow_fault == "translation":
            return self.translated(source, destination)
        has_switch = any(distance_between(*pair) == SWITCH for pair in combinations(self.gpus, 2))
        return _is_redirected(source, destination, "switch" if has_switch else "root")

    def _speed(self, source: Function, destination: Function, direct: bool) -> float:
        noise = 1 + self.machine.speed_noise * self._luck.uniform(-1, 1)
        slowdown = SLOWDOWN if direct and self._is_slow(source, destination) else 1
        return _speed_of_links(source, destination, direct) * noise / slowdown

    def _path(self, source: Function, destination: Function) -> Path:
        p2p, fault = self.offers_p2p(source, destination), self.copy_fault(source, destination)
        speeds = self._speed(source, destination, p2p), self._speed(source, destination, False)
        return Path(fault, p2p, *speeds, self.machine.peer_memory_fault)

    @property
    def cuda_starts(self) -> bool:
        return self._cuda_error() is None

    def translated(self, source: Function, destination: Function) -> bool:
        """Whether the IOMMU translates a pair's traffic. What turns around inside a switch never meets it."""
        if distance_between(source, destination) == NVLINK:
            return False
        stays_in_switch = source.chain[0] is destination.chain[0] and not source.chain[-2].redirects
        return self.bus.domain == "DMA-FQ" and not stays_in_switch

    def kernel_log_of_a_test(self) -> list[str]:
        if not (self.machine.translation_fault and self.machine.logs_iommu_faults):
            return []
        pairs = permutations(self.gpus, 2)
        blocked = {a.address for a, b in pairs if self.offers_p2p(a, b) and self.translated(a, b)}
        line = INTELS_FAULT if self.machine.cpu_vendor == "intel" else AMDS_FAULT
        return ["[  312.004] " + line.format(short=address[5:], full=address) for address in sorted(blocked)]

    def rig(self, env: dict[str, str], in_container: bool = False) -> Rig:
        nccl, machine = Nccl(self.disk, env, self.machine.nccl_version, in_container), self.machine
        numbered = list(enumerate(self.gpus))
        pairs = {(i, j): (a, b) for (i, a), (j, b) in combinations(numbered, 2)}
        routes = {key: self._route(*pair, nccl, nccl.reach) for key, pair in pairs.items()}
        # By itself NCCL keeps P2P below a switch; on AMD, though, not in a communicator of two.
        far = [key for key in pairs if distance_between(*pairs[key]) == HOST and not nccl.has_p2p_setting]
        detours = {key: self._route(*pairs[key], nccl, SWITCH) for key in far}
        through_nics = NicPath(self.bus, self.gpus, nccl)
        if nccl.uses_network:
            routes = dict.fromkeys(routes, through_nics.route)
        return Rig(
            gpus=[Gpu(card_of(gpu).name, gpu.address, uuid_of(gpu)) for gpu in self.gpus],
            copies={(i, j): self._path(a, b) for (i, a), (j, b) in permutations(numbered, 2)}
            | ({(0, 0): Path("flip")} if len(self.gpus) == 1 and machine.bad_card == 0 else {}),
            collectives=routes | {(i, i): through_nics.to_other_nodes for i, _ in numbered},
            group_route=self._of_group(routes.values(), nccl),
            detours=detours,
            group_detour=self._of_group((routes | detours).values(), nccl),
            detours_from_ranks=3 if machine.cpu_vendor == "amd" else 2,
            limits_p2p=nccl.has_p2p_setting,
            most_peers=len(self.gpus) if machine.nvswitches else Rig.most_peers,
            cuda_error=self._cuda_error(),
            nccl_error=nccl.start_up_error()
            or self._nccl_error(nccl, list(routes.values()))
            or through_nics.error,
            root="" if in_container else str(self.disk.root),
            nccl_version=machine.nccl_version,
            shm_bytes=machine.shm_mib << 20,
            memlock_bytes=machine.memlock_kib and machine.memlock_kib << 10,
        )

    def _of_group(self, routes: Iterable[Route], nccl: Nccl) -> Route:
        if self.machine.nvls_fault and not nccl.has_off("NVLS"):
            return Route("hang")
        return min(routes, key=lambda route: (route.fault is None, route.gb_per_s), default=Route())

    def libraries_differ(self) -> bool:
        # Debian keeps them in a folder below, and has only a link without the version here.
        libraries = self.disk.glob("/usr/lib/x86_64-linux-gnu/**/libnvidia-ml.so.*.*")
        return bool(libraries) and not any(path.endswith(f".so.{self.driver}") for path in libraries)

    def _cuda_error(self) -> str | None:
        machine = self.machine
        if not self.driver:
            return "Found no NVIDIA driver on your system"
        if self.libraries_differ():
            return "Error 803: system has unsupported display driver / cuda driver combination"
        if machine.has_fabric and not Drivers(self.disk, machine).fabric_manager_runs:
            return "Error 802: system not yet initialized"
        if machine.hmm_fault and self.disk.read("/sys/module/nvidia_uvm/parameters/uvm_disable_hmm") != "Y\n":
            return "CUDA driver initialization failed, you might not have a CUDA gpu."
        return None

    def _nccl_error(self, nccl: Nccl, routes: list[Route]) -> str | None:
        machine, boot_id = self.machine, self.disk.read("/proc/sys/kernel/random/boot_id")
        if f"{machine.fabric_restarted_in_boot}\n" == boot_id and not nccl.has_off("NVLS"):
            return "transport/nvls.cc:244 NCCL WARN Cuda failure 1 'invalid argument'"
        linked = [pair for pair in combinations(self.gpus, 2) if distance_between(*pair) == NVLINK]
        if nccl.reach >= NVLINK and not all(self.offers_p2p(*pair) for pair in linked):
            return "unhandled cuda error; NCCL WARN P2P is disabled between NVLINK connected GPUs"
        if machine.cumem_host_fault and not nccl.has_off("CUMEM_HOST"):
            return "transport/shm.cc:590 NCCL WARN Cuda failure 217 'peer access is not supported'"
        through_host = any(route.transport.startswith("SHM") for route in routes)
        if through_host and machine.shm_mib < SHM_MIB_PER_GPU * len(self.gpus):
            return "NCCL WARN Error while creating shared memory segment"
        has_rdma = any(f.card and f.card.driver == "mlx5_core" for f in self.bus.functions)
        if has_rdma and machine.memlock_kib and machine.memlock_kib < 1024:
            return "NCCL WARN Call to ibv_create_qp failed with error Cannot allocate memory"
        return None

    def _route(self, first: Function, second: Function, nccl: Nccl, reach: int) -> Route:
        machine, distance = self.machine, distance_between(first, second)
        direct = distance <= reach and self.offers_p2p(first, second)
        transport, speed = "P2P/CUMEM" if direct else "SHM/direct", self._speed(first, second, direct) * 0.8
        pair = self.gpus.index(first), self.gpus.index(second)
        if machine.bad_card in pair:
            return Route("zeros", transport, speed)
        if card_of(first).compute_capability >= (12, 0) and nccl.release <= (2, 26, 2):
            return Route("crash-large", transport, speed)
        broken = machine.underpowered_card in pair or (machine.cumem_fault and nccl.uses_cumem)
        if direct and distance != NVLINK:
            scope = machine.nccl_p2p_fault
            broken |= scope == "everywhere" or (scope == "across-root-ports" and distance == HOST)
            broken |= _is_redirected(first, second, machine.redirect_fault)
        broken |= direct and bool(self.copy_fault(first, second))
        return Route("hang" if broken else None, transport, speed)


def card_of(gpu: Function) -> Card:
    assert gpu.card
    return gpu.card


def uuid_of(gpu: Function) -> str:
    return f"GPU-00000000-0000-0000-0000-0000000000{gpu.address[5:7]}"


def distance_between(first: Function, second: Function) -> int:
    ours, theirs = card_of(first), card_of(second)
    if ours.nvlink is not None and ours.nvlink == theirs.nvlink and ours.nvlinks and theirs.nvlinks:
        return NVLINK
    return SWITCH if first.chain[0] is second.chain[0] else HOST


def _is_redirected(source: Function, destination: Function, kind_of_port: str | None) -> bool:
    if source.chain[0] is destination.chain[0]:
        return kind_of_port == "switch" and source.chain[-2].redirects
    return kind_of_port == "root" and source.chain[0].redirects


def _speed_of_links(first: Function, second: Function, direct: bool) -> float:
    if direct and distance_between(first, second) == NVLINK:
        return GB_PER_S_PER_NVLINK * min(card_of(first).nvlinks, card_of(second).nvlinks)
    share = min(card_of(first).lanes, card_of(second).lanes) / 16
    share *= min(card_of(first).speed, card_of(second).speed) / 16
    return (DIRECT_GB_PER_S if direct else STAGED_GB_PER_S) * share
