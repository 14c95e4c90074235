"""`autofit doctor`: what on this machine decides how much memory a step can have."""

import os
import platform
import re
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import jax

from autofit import targets
from autofit._base.errors import AutofitError, InputError
from autofit._base.units import Budget, format_bytes
from autofit._version import __version__

Level = Literal["ok", "note", "problem"]

_WIDTH = 100
_GPU_TENSORFLOWS = ("tensorflow", "tensorflow-gpu", "tf-nightly")
_CUDA_PLUGINS = ("jax-cuda12-plugin", "jax-cuda13-plugin")
_PREALLOCATE = targets.PREALLOCATE_VARIABLE
_ALLOCATOR = "XLA_PYTHON_CLIENT_ALLOCATOR"
# A desktop or an idle notebook holds this share of a card without getting in the pool's way.
_HARMLESS_SHARE = 0.05
# JAX's default pool and a CUDA context, as a share of the slightly larger total that nvidia-smi gives.
_LEAST_JAX_SHARE, _MOST_JAX_SHARE = 0.72, 0.82


@dataclass(frozen=True)
class Finding:
    """One thing that was checked.

    Attributes:
      level: A "problem" is likely to cost memory or stop JAX. A "note" is worth knowing.
      topic: What it is about, in a word or two.
      message: What was found.
      fix: What to do about it. Empty only where all is well.
    """

    level: Level
    topic: str
    message: str
    fix: str = ""


def findings() -> list[Finding]:
    """Examines this machine. Starts JAX's backend, but allocates nothing on it."""
    # Asked first, so that this process's own CUDA context is not among the users.
    cards, users = targets.nvidia_cards(), targets.nvidia_card_users()
    return [
        *_packages(),
        *_devices(cards),
        *_compilers(),
        *_card_users(cards, users),
        *_reservation(cards),
        *_pinned_memory(cards),
        *_tensorflow(cards),
        *_pool_settings(),
        *_jax_settings(),
    ]


def render(findings: Sequence[Finding]) -> str:
    """Returns findings as plain text, each fix under its finding, and a count of the problems."""
    indent = " " * 9
    lines = []
    for finding in findings:
        lines += textwrap.wrap(
            f"{finding.level:<9}{finding.topic}: {finding.message}",
            _WIDTH,
            subsequent_indent=indent,
            break_long_words=False,
            break_on_hyphens=False,
        )
        if finding.fix:
            lines.append(f"{indent}Fix: {finding.fix}")  # Unwrapped, so that a command can be copied.
    problems = sum(finding.level == "problem" for finding in findings)
    summary = {0: "No problems found.", 1: "1 problem found."}.get(problems, f"{problems} problems found.")
    return "\n".join([*lines, "", summary])


def _packages() -> Iterator[Finding]:
    jaxlib = targets.package_version("jaxlib")
    yield Finding(
        "ok",
        "versions",
        f"autofit {__version__}, JAX {jax.__version__}, jaxlib {jaxlib}, Python {platform.python_version()}.",
    )
    if other := targets.package_version("autofit"):
        yield Finding(
            "problem",
            "packages",
            f"PyPI's autofit {other} is installed. It is an unrelated project with the same import name, "
            "so the two overwrite or hide each other's files.",
            "Run `pip uninstall autofit`, then reinstall jax-autofit. To use both, keep two environments.",
        )
    plugins = {name: version for name in _CUDA_PLUGINS if (version := targets.package_version(name))}
    if len(plugins) > 1:
        yield Finding(
            "problem",
            "packages",
            "JAX's plugins for CUDA 12 and 13 are both installed, and only one of them can register.",
            "Remove one, as in `pip uninstall jax-cuda12-plugin jax-cuda12-pjrt`.",
        )
    for name, version in plugins.items():
        if version != jaxlib:
            yield Finding(
                "problem",
                "packages",
                f"{name} is version {version}, but jaxlib is {jaxlib}. They must match.",
                f'pip install "{name}=={jaxlib}"',
            )


def _devices(cards: Sequence[targets.Card]) -> Iterator[Finding]:
    targets.prepare_process("auto")
    try:
        devices = jax.local_devices()
    except Exception as error:  # A plugin can fail in any way, and the other checks may say why.
        yield Finding(
            "problem",
            "devices",
            f"JAX could not start: {str(error) or type(error).__name__}",
            "Fix the other problems listed here. JAX_PLATFORMS=cpu starts it without an accelerator.",
        )
        return
    kinds = Counter(device.device_kind for device in devices)
    yield Finding("ok", "devices", ", ".join(f"{count} x {kind}" for kind, count in kinds.items()) + ".")
    if devices[0].platform == "cpu" and (cards or targets.has_tpu()):
        yield _unused_accelerator(cards)
    yield _pool(devices[0])


def _unused_accelerator(cards: Sequence[targets.Card]) -> Finding:
    found = f"This machine has {f'a GPU ({cards[0].name})' if cards else 'a TPU'}, but JAX runs on the CPU"
    for name in ("JAX_PLATFORMS", "JAX_PLATFORM_NAME"):
        if (value := os.environ.get(name, "")).startswith("cpu"):
            return Finding(
                "note", "devices", f"{found}, because {name}={value}.", f"To use it, unset {name}."
            )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if cards and visible in ("", "-1"):
        message = f"{found}, because CUDA_VISIBLE_DEVICES={visible!r} hides every card."
        return Finding("note", "devices", message, "To use it, unset CUDA_VISIBLE_DEVICES.")
    extra = f"cuda{targets.cuda_compiler().cuda_major}" if cards else "tpu"
    return Finding("problem", "devices", f"{found}.", f'pip install "jax[{extra}]=={jax.__version__}"')


def _pool(device: jax.Device) -> Finding:
    try:
        target = targets.resolve("auto", [device])
        allowance = targets.usable(target, Budget())
    except AutofitError as error:
        return Finding("note", "memory", f"The pool's size is unknown. {error}", "Run this again after that.")
    if target.platform != "gpu":
        return Finding("ok", "memory", allowance.explanation)
    message = allowance.explanation
    if target.limit_bytes is not None:
        message += f" The allocator reports a limit of {format_bytes(target.limit_bytes)}."
    name, value = targets.fraction_setting()
    if value or _fraction() >= targets.LARGEST_ADVISED_FRACTION:
        return Finding("ok", "memory", message)
    fix = f"If nothing else needs the card, set {name}={targets.LARGEST_ADVISED_FRACTION} before JAX starts."
    return Finding("note", "memory", message, fix)


def _compilers() -> Iterator[Finding]:
    for topic, compiler in (
        ("GPU compiler", targets.cuda_compiler()),
        ("TPU compiler", targets.tpu_compiler()),
    ):
        if compiler.installed:
            yield Finding("ok", topic, f"{compiler.status}.")
        else:
            yield Finding(
                "note", topic, f"{compiler.status}, so its targets cannot be used.", compiler.install
            )


def _card_users(cards: Sequence[targets.Card], users: Sequence[targets.CardUser]) -> Iterator[Finding]:
    fraction = _fraction()
    for index, card in enumerate(cards):
        on_card = [user for user in users if user.card_uuid == card.uuid]
        others = [user for user in on_card if user.pid != os.getpid()]
        used = card.used_bytes - sum(user.used_bytes for user in on_card if user not in others)
        topic = f"GPU {index}"
        if not card.total_bytes:
            continue
        crowded = used > max(1 - fraction, _HARMLESS_SHARE) * card.total_bytes
        if not others and used <= _HARMLESS_SHARE * card.total_bytes:
            yield Finding("ok", topic, f"Nothing else is using this {card.name}.")
            continue
        holders = ", ".join(
            f"{user.name} (pid {user.pid}, {format_bytes(user.used_bytes)})" for user in others
        )
        message = (
            f"{format_bytes(used)} of this {card.name}'s {format_bytes(card.total_bytes)} is held by "
            f"{holders or 'processes that are not visible from here'}."
        )
        if crowded:
            message += f" That leaves too little for a pool of {fraction:.0%}."
        if any(_LEAST_JAX_SHARE <= user.used_bytes / card.total_bytes <= _MOST_JAX_SHARE for user in others):
            message += (
                " About three quarters of a card is the mark of another JAX process, such as a notebook."
            )
        yield Finding(
            "problem" if crowded else "note",
            topic,
            message,
            "Stop what you do not need, pick another card with CUDA_VISIBLE_DEVICES, or lower "
            f"{targets.fraction_setting()[0]} to the share that is free.",
        )


def _reservation(cards: Sequence[targets.Card]) -> Iterator[Finding]:
    if not cards or not targets.preallocates() or targets.allocator() == "platform":
        return
    yield Finding(
        "note",
        "reservation",
        f"JAX reserves its whole pool ({_fraction():.0%} of the card) up front, so nvidia-smi shows a nearly "
        "full card even for a tiny model. That is not what the step uses.",
        'Read jax.local_devices()[0].memory_stats()["peak_bytes_in_use"] instead.',
    )


def _pinned_memory(cards: Sequence[targets.Card]) -> Iterator[Finding]:
    name, limit, machine = targets.HOST_LIMIT_VARIABLE, targets.pinned_limit(), targets.host_memory_bytes()
    if (value := os.environ.get(name, "").strip()) and not value.isdecimal():
        yield _setting("problem", f"{name}={value!r} is ignored.", "Set a whole number of GiB, such as 512.")
    if cards and machine > 2 * limit * len(cards):
        yield Finding(
            "note",
            "host memory",
            f"JAX pins at most {format_bytes(limit)} of this machine's {format_bytes(machine)} for each GPU. "
            "Unless that is preallocated, a step can count on offloading half as much.",
            f"For more, set {name} to a number of GiB before JAX starts.",
        )


def _tensorflow(cards: Sequence[targets.Card]) -> Iterator[Finding]:
    installed = next(
        (f"{name} {version}" for name in _GPU_TENSORFLOWS if (version := targets.package_version(name))), None
    )
    if not cards or not installed:
        return
    grows = os.environ.get("TF_FORCE_GPU_ALLOW_GROWTH") == "true"
    claim = "it keeps part of the card" if grows else "it claims nearly all the free memory"
    yield Finding(
        "note" if grows else "problem",
        "TensorFlow",
        f"{installed} can use the GPU. Once a program runs it, even just for tf.data, {claim}.",
        'Call tf.config.set_visible_devices([], "GPU") right after importing it, or use tensorflow-cpu.',
    )


def _pool_settings() -> Iterator[Finding]:
    new, old = targets.FRACTION_VARIABLES
    fractions = [name for name in (new, old) if os.environ.get(name)]
    if len(fractions) > 1:
        yield _setting(
            "problem", f"{new} and {old} are both set, which stops JAX using a GPU.", f"Unset {old}."
        )
    name, value = targets.fraction_setting()
    try:
        targets.pool_fraction()
    except InputError:
        message = f"{name}={value!r} is not a share of the card."
        yield _setting("problem", message, "Set a number such as 0.9, or unset it.")
    else:
        if (
            value
            and re.fullmatch(r"\d+\.?\d*", value)
            and float(value) > 1
            and not targets.has_unified_memory()
        ):
            message = f"{name}={value} asks for more than the whole card."
            yield _setting("problem", message, "It is a share, not a percentage: set a number such as 0.9.")
    if fractions and name not in fractions:
        yield _setting("note", f"{name} in XLA_FLAGS overrides {fractions[0]}.", "Keep one of the two.")
    if targets.has_unified_memory():
        message = "TF_FORCE_UNIFIED_MEMORY is on, so a step may fill the card, and past that is paged slowly."
        yield _setting("note", message, "To stay on the card, give a budget smaller than it.")

    preallocate = os.environ.get(_PREALLOCATE, "")
    if targets.allocator() == "platform":
        ignored = f" It has no pool, so {fractions[0]} does not limit it." if fractions else ""
        message = f"{_ALLOCATOR}=platform asks the driver for every buffer, which is slow.{ignored}"
        yield _setting("note", message, f"Unset {_ALLOCATOR} unless you are debugging memory.")
    elif not targets.preallocates():
        message = (
            f"{_PREALLOCATE}={preallocate} grows the pool in pieces, so a step's one large block of "
            "temporaries can fail although enough memory is free. autofit counts on half of the pool."
        )
        yield _setting("note", message, f"Unset {_PREALLOCATE} if the card is not shared.")
    elif preallocate.lower() not in ("", "true", "1"):
        message = f"JAX reads {_PREALLOCATE}={preallocate!r} as true."
        yield _setting("problem", message, 'To turn preallocation off, write "false".')


def _jax_settings() -> Iterator[Finding]:
    platforms, name = os.environ.get("JAX_PLATFORMS"), os.environ.get("JAX_PLATFORM_NAME")
    if platforms and name and name not in re.sub(r"cuda|rocm", r"\g<0>,gpu", platforms).split(","):
        message = f"JAX_PLATFORM_NAME={name} asks for a backend that JAX_PLATFORMS={platforms} leaves out."
        yield _setting("problem", message, "Unset JAX_PLATFORM_NAME.")
    count = os.environ.get("JAX_NUM_CPU_DEVICES")
    flag = "xla_force_host_platform_device_count"
    if count and (flagged := targets.flag_value(flag)) and count != flagged:
        message = f"JAX_NUM_CPU_DEVICES={count} overrides --{flag}={flagged} in XLA_FLAGS."
        yield _setting("note", message, "Keep one of the two.")
    if jax.config.values["jax_enable_x64"]:
        message = "JAX_ENABLE_X64 is on, so NumPy inputs and new arrays can be float64, at twice the size."
        yield _setting("note", message, "Unset it, or give such arrays a float32 dtype.")
    if jax.config.values["jax_disable_jit"]:
        message = "JAX_DISABLE_JIT is on, so steps run uncompiled, and compiled figures do not apply."
        yield _setting("problem", message, "Unset JAX_DISABLE_JIT.")


def _setting(level: Level, message: str, fix: str) -> Finding:
    return Finding(level, "environment", message, fix)


def _fraction() -> float:
    try:
        return targets.pool_fraction()[0]
    except InputError:  # Reported with the other settings.
        return targets.DEFAULT_FRACTION
