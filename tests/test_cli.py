import os
import signal
import subprocess
import sys
import threading
from importlib.metadata import version
from pathlib import Path

import pytest

from adapterkit.interrupts import uninterrupted, unwinding_on_signals
from tests.forking import in_fork, run_cli

BIN = Path(sys.executable).parent


def test_the_version_is_the_distributions():
    assert run_cli("--version").stdout == f"adapterkit {version('adapterkit')}\n"


@pytest.mark.parametrize(
    ("typed", "offered"),
    [("ver", ["verify"]), ("verify --for", ["--format"]), ("new My --host u", ["unirl"])],
)
def test_bash_completes_commands_options_and_values(tmp_path, typed, offered):
    script = f"""
        adapterkit --install-completion >/dev/null && . ~/.bash_completions/adapterkit.sh
        COMP_WORDS=(adapterkit {typed}) COMP_CWORD={len(typed.split())}
        _adapterkit_completion adapterkit && echo "${{COMPREPLY[@]}}"
    """
    environment = {"HOME": str(tmp_path), "PATH": f"{BIN}:{os.defpath}"}
    assert subprocess.check_output(["bash", "-c", script], env=environment, text=True).split() == offered


def events_around_a_signal(number):
    events = []
    try:
        with unwinding_on_signals(), uninterrupted():
            # Libraries start threads, and the system may hand a signal to any of them.
            sender = threading.Thread(target=signal.raise_signal, args=[number])
            sender.start()
            sender.join()
            events.append("finished")
    except SystemExit as stop:
        events.append(repr(stop))
    return events


@pytest.mark.parametrize(("number", "stop"), [(signal.SIGTERM, "SystemExit(143)"), (signal.SIGHUP, "SystemExit(129)")])
def test_a_signal_waits_for_the_end_of_an_uninterrupted_block(number, stop):
    def as_in_a_terminal():
        signal.signal(number, signal.SIG_DFL)
        return events_around_a_signal(number)

    assert in_fork(as_in_a_terminal) == ["finished", stop]


def test_an_interrupt_that_a_library_turns_into_another_error_is_still_an_interrupt():
    def interrupted_import():
        with pytest.raises(SystemExit) as stop, unwinding_on_signals():
            try:
                signal.raise_signal(signal.SIGTERM)
            except KeyboardInterrupt:
                raise ImportError from None
        return stop.value.code

    assert in_fork(interrupted_import) == 143


def test_under_nohup_a_hangup_stays_ignored():
    def under_nohup():
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        return events_around_a_signal(signal.SIGHUP)

    assert in_fork(under_nohup) == ["finished"]
