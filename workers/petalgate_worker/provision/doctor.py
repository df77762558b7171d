"""`petalgate doctor`: what each device is, whether it can serve, and which kernels pass their check on it."""

import logging
import os
import platform
import shlex
import sys
from collections.abc import Iterator

import torch
from pydantic import BaseModel

from petalgate_common.config.launch_settings import DoctorSettings
from petalgate_common.config.values import format_size
from petalgate_common.errors import StartupError
from petalgate_common.nvidia import DriverCard, driver_cards
from petalgate_common.roles import exec_role
from petalgate_worker.model.device import Placement, choose_dtype, free_bytes, list_devices
from petalgate_worker.model.gpu.cards import card_of, on_gpu, use_device, why_unusable
from petalgate_worker.model.gpu.faults import FatalKernelError
from petalgate_worker.model.kernels.checks import KERNELS, library_versions
from petalgate_worker.model.kernels.result_cache import GPU_RESULTS, forget
from petalgate_worker.provision.device_trial import try_device

_log = logging.getLogger(__name__)

# Counts the new processes that have gone on after a kernel lost the device.
_RESTARTS_VARIABLE = "_PETALGATE_DOCTOR_RESTARTS"
_MAX_RESTARTS = 8


class DeviceReport(BaseModel):
    device: str
    name: str
    capability: str | None = None
    free_bytes: int | None = None
    dtype: str | None = None
    # Why it cannot serve, and what to do about that.
    problem: str | None = None
    advice: str | None = None
    # For each kernel that was tried: why it is left out, or None.
    kernels: dict[str, str | None] = {}


class Report(BaseModel):
    torch: str
    cuda: str | None
    driver: str | None
    libraries: dict[str, str]
    devices: list[DeviceReport]
    # Why --device cannot serve.
    problem: str | None


def print_diagnosis(settings: DoctorSettings) -> None:
    # The report has the same. On a GPU the checks take minutes, and their lines show the progress.
    logging.getLogger("petalgate_worker.model.kernels.loader").setLevel(logging.ERROR)
    report = diagnose(settings)
    print(report.model_dump_json(indent=2) if settings.json else "\n".join(_lines(report)))
    sys.stdout.flush()
    if report.problem:
        raise StartupError(report.problem)


def diagnose(settings: DoctorSettings) -> Report:
    """Every check runs anew, and replaces what earlier processes have found."""
    cards, problem = driver_cards(), None
    try:
        usable = list_devices(settings.device)
    except StartupError as error:
        usable, problem = [], str(error)
    if any(map(on_gpu, usable)) and _RESTARTS_VARIABLE not in os.environ:
        forget(GPU_RESULTS)
    tried = [_try(device, settings) for device in usable]
    problem = problem or next(
        (f"{each.device} cannot serve: {each.problem}" for each in tried if each.problem), None
    )
    return Report(
        torch=torch.__version__,
        cuda=torch.version.cuda,
        driver=cards[0].driver if cards else None,
        libraries=library_versions(),
        devices=[*(_unusable(cards) if settings.device != "cpu" else ()), *tried],
        problem=problem,
    )


def _try(device: torch.device, settings: DoctorSettings) -> DeviceReport:
    if device.type == "cuda":
        _log.info("checking %s; compiling the kernels takes a few minutes the first time", device)
    dtype, card = choose_dtype(settings.dtype, device), card_of(device) if device.type == "cuda" else None
    report = DeviceReport(
        device=str(device),
        name=card.name if card else f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}",
        capability=_dotted(card.capability) if card else None,
        dtype=str(dtype).removeprefix("torch."),
    )
    KERNELS.problems = {}
    try:
        use_device(device)
        report.free_bytes = free_bytes(device)
        try_device(Placement(device, dtype))
    except Exception as error:
        restarts = int(os.environ.get(_RESTARTS_VARIABLE, "0"))
        if isinstance(error, FatalKernelError) and restarts < _MAX_RESTARTS:
            os.environ[_RESTARTS_VARIABLE] = str(restarts + 1)
            exec_role("doctor", settings)
        report.problem = " ".join(f"{type(error).__name__}: {error}".split())
    report.kernels = dict(sorted(KERNELS.problems.items()))
    return report


def _unusable(cards: list[DriverCard]) -> Iterator[DeviceReport]:
    """The cards that this torch cannot use, whether or not it counts them."""
    counted = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if torch.cuda.is_available():
        by_name = {card.name: card for card in cards}
        found = [(str(d), by_name.get(card_of(d).name), why) for d in counted if (why := why_unusable(d))]
    else:
        cause = f"the driver cannot run CUDA {torch.version.cuda}, or CUDA_VISIBLE_DEVICES hides the card"
        found = [
            ("cuda", card, cause if torch.version.cuda else "this torch was built without CUDA")
            for card in cards
        ]
    for device, card, problem in found:
        name, capability = (card.name, _dotted(card.capability)) if card else ("a GPU", None)
        yield DeviceReport(
            device=device, name=name, capability=capability, problem=problem, advice=_advice(card, cards)
        )


def _advice(card: DriverCard | None, cards: list[DriverCard]) -> str:
    if not card or not card.torch_build:
        return "install NVIDIA's driver 580 or a newer one, and run `petalgate doctor` again"
    # One build must serve all the cards that it can.
    old = card.capability < (10, 0) and any(each.torch_build == "cu126" for each in cards)
    python, pin = shlex.quote(sys.executable), f"torch=={torch.__version__.partition('+')[0]}"
    options = (
        f"--python {python} --reinstall-package torch --torch-backend={'cu126' if old else card.torch_build}"
    )
    return f"{python} -m pip install uv && {python} -m uv pip install {options} {pin}"


def _dotted(capability: tuple[int, ...]) -> str:
    return ".".join(map(str, capability))


def _lines(report: Report) -> Iterator[str]:
    build = f"built for CUDA {report.cuda}" if report.cuda else "built without CUDA"
    libraries = "".join(f", {name} {version}" for name, version in report.libraries.items())
    yield f"torch {report.torch} ({build}){libraries}"
    yield f"NVIDIA driver {report.driver}" if report.driver else "no NVIDIA driver"
    for each in report.devices:
        free = f"{format_size(each.free_bytes)} free" if each.free_bytes else None
        facts = each.name, each.capability and f"compute capability {each.capability}", free, each.dtype
        yield f"\n{each.device}: {', '.join(filter(None, facts))}"
        yield f"  cannot serve: {each.problem}" if each.problem else "  can serve"
        if each.advice:
            yield f"  to mend it: {each.advice}"
        for name, problem in each.kernels.items():
            yield f"  {name:<32} {f'left out: {problem}' if problem else 'passed'}"
