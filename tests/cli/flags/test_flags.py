import os
import subprocess
import sys
from importlib.metadata import version

import pytest

from kungfu.cli import distribute, rrun, run
from kungfu.cli.flags import REFUSED, SECTIONS, parse_flags
from support import ROOT

FLAGS = [flag for flags in SECTIONS.values() for flag in flags]


@pytest.mark.parametrize(
    ("argv", "values", "program"),
    [
        ("-np 2 prog -np 9", {"size": 2}, "prog -np 9"),
        ("--np=2 -v=false --q prog", {"size": 2, "echo": False, "quiet": True}, "prog"),
        ("-q false", {"quiet": True}, "false"),
        ("-np 1 --np 3 -- -prog -h", {"size": 3}, "-prog -h"),
        ("-timeout=1m30s -delay 200ms p", {"timeout": 90, "delay": 0.2}, "p"),
        ("-x A=b=c -x=B= p", {"exports": [("A", "b=c"), ("B", "")]}, "p"),
        ("--num-proc 2 --log-level TRACE p", {"size": 2, "log_level": "DEBUG"}, "p"),
        ("--no-stall-check --max_restarts 2 p", {"stall_check": False, "max_restarts": 2}, "p"),
        ("-network-interface a -network-interface b,c p", {"network_interfaces": [*"abc"]}, "p"),
        ("-port-range 7-9 -self ::1 p", {"port_range": range(7, 10), "own_host": "::1"}, "p"),
    ],
)
def test_go_spelling(argv, values, program):
    assert parse_flags(FLAGS, argv.split(), REFUSED) == (values, program.split())


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("-hostfil x PROG", "unknown flag -hostfil. Did you mean -hostfile?"),
        ("-np", "-np needs a value"),
        ("-np 2", "no program to run"),
        ("-np 0 PROG", "bad value for -np: expected a whole number from 1 to 8192"),
        ("-np 99999999 PROG", "from 1 to 8192"),
        ("-v=maybe PROG", "expected true or false"),
        ("-timeout soon PROG", "'soon' is not a duration"),
        ("-H 127.0.0.1:x PROG", "bad host '127.0.0.1:x'"),
        ("-hostfile bad PROG", "bad, line 2 ('127.0.0.2 slots=x')"),
        ("-np 5 -H 127.0.0.1:2,127.0.0.2 PROG", "-np 5 needs 2 more than the hosts' 3 slots"),
        ("-np 3 -port-range 9000-9001 PROG", "-port-range has 2 port(s), but 127.0.0.1 runs 3"),
        ("-network-interfaces lo, PROG", "the value is empty"),
        ("-network-interfaces lo -self 127.0.0.1 PROG", "does not go with -self or -nic"),
        ("-port-range 9-8 PROG", "expected FIRST-LAST"),
        ("-H 127.0.0.1 -self 127.0.0.2 PROG", "-self 127.0.0.2 is none of the hosts (127.0.0.1)"),
        ("-nic none0 PROG", "-nic none0 has no address here. These do: lo"),
        ("-H 127.0.0.1 -ip-family 6 PROG", "127.0.0.1 has no IPv6 address"),
        ("-x NOT_SET_ANYWHERE PROG", "NOT_SET_ANYWHERE is not set"),
        ("-x KUNGFU_JOB_SECRET=hunter2 PROG", "Export the secret instead"),
        ("-rendezvous zk://me:hunter2@127.0.0.1 PROG", "must look like tcp://HOST:PORT"),
        ("-secret-file /dev/null PROG", "there is no file"),
        ("-x KUNGFU_ENCRYPT=maybe PROG", "KUNGFU_ENCRYPT is 'maybe', but must be one of 1, true"),
        ("-strategy RINGS PROG", "Did you mean RING?"),
        ("-tuning missing.json PROG", "there is no file 'missing.json'"),
        ("-logdir bad/logs PROG", "cannot write logs to bad/logs"),
        ("-replace PROG", "-replace is for elastic jobs. Add -min-np, -max-np or -w"),
        ("-np 5 -max-np 4 PROG", "but they are 1, 5 and 4"),
        ("-max-np 3000 PROG", "from 1 to 2048"),
        ("-max-np 99999 PROG", "from 1 to 2048"),
        ("-np 3000 -min-np 1 PROG", "an elastic job has at most 2048 workers"),
        ("-np 2 -stdin 2 PROG", "-stdin needs a rank below -np"),
        ("--no-np 2 PROG", "unknown flag -no-np"),
        ("--nproc_per_node=2 PROG", "-nproc-per-node is not supported: write -np N"),
        ("-min-np 3 -max-np 2 PROG", "but they are 3, 1 and 2"),
        ("-np 3 -min-np 1 -H 127.0.0.1:2 PROG", "needs 1 more than the hosts' 2 slot(s)"),
        ("-min-np 3 -H 127.0.0.1:2 PROG", "needs 1 more than the hosts' 2 slot(s)"),
        ("-w -np 3 -port-range 9000-9001 PROG", "widen -port-range"),
        ("-w -config-server file://cluster.json PROG", "three slashes"),
        ("-w -affinity PROG", "Give -max-np"),
        ("-w -elastic-mode restart PROG", "expected reload"),
        ("-w --blacklist-cooldown-range 10 PROG", "bad value for -blacklist-cooldown-range"),
        ("-w -self 127.0.0.1 -rendezvous file:///none PROG", "Give -job-id"),
        ("--host-discovery-script true -H 127.0.0.1 PROG", "Leave out -H"),
    ],
)
def test_bad_command_lines_start_nothing(argv, message, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bad").write_text("127.0.0.1\n127.0.0.2 slots=x\n")
    assert run.main(argv.replace("PROG", "touch started").split()) == 2
    out, err = capfd.readouterr()
    assert message in err
    assert "hunter2" not in out + err
    assert os.listdir(tmp_path) == ["bad"]


# Those of Horovod 0.28.1, but for -v, and those of torchrun.
SWITCHES = """check-build cb disable-cache verbose hierarchical-allreduce no-hierarchical-allreduce
    hierarchical-allgather no-hierarchical-allgather torus-allreduce no-torus-allreduce autotune
    no-autotune timeline-mark-cycles no-timeline-mark-cycles stall-check no-stall-check tcp
    mpi-threads-disable no-mpi-threads-disable log-with-timestamp log-without-timestamp gloo mpi
    prefix-timestamp prefix-output-with-timestamp log-hide-timestamp no-log-hide-timestamp jsrun
    standalone m module no-python run-path virtual-local-rank"""
WITH_VALUES = """np num-proc start-timeout network-interfaces network-interface output-filename
    config-file p ssh-port fusion-threshold-mb cycle-time-ms cache-capacity autotune-log-file
    autotune-warmup-samples autotune-steps-per-sample autotune-bayes-opt-max-samples
    autotune-gaussian-process-noise min-np min-num-proc max-np max-num-proc slots-per-host
    elastic-timeout reset-limit timeline-filename stall-check-warning-time-seconds
    stall-check-shutdown-time-seconds mpi-args binding-args num-nccl-streams thread-affinity
    gloo-timeout-seconds host-discovery-script
    nnodes nproc-per-node rdzv-backend rdzv-endpoint rdzv-id rdzv-conf max-restarts role log-dir
    monitor-interval start-method event-log-handler r redirects t tee local-ranks-filter node-rank
    duplicate-stdout-filters duplicate-stderr-filters master-addr master-port local-addr logs-specs
    numa-binding signals-to-handle shutdown-timeout"""


def test_no_flag_of_horovodrun_or_torchrun_is_unknown(capfd):
    for name, *value in [*zip(SWITCHES.split()), *((name, "2") for name in WITH_VALUES.split())]:
        argv = [f"--{name}", *value, "program"]
        if name in REFUSED:
            assert run.main(argv) == 2 and REFUSED[name] in capfd.readouterr().err
        else:
            assert parse_flags(FLAGS, argv, REFUSED)[1] == ["program"]
    assert run.main(["--version"]) == 0
    assert capfd.readouterr().out == f"{version('kungfu-collective')}\n"


def test_a_bad_variable_is_named(monkeypatch, capfd):
    monkeypatch.setenv("KUNGFU_USE_AFFINITY", "sometimes")
    assert run.main(["true"]) == 2
    assert "bad value for KUNGFU_USE_AFFINITY" in capfd.readouterr().err


def test_help_and_manual_cover_every_flag(capfd):
    from kungfu.collective import STRATEGY_NAMES

    manual = (ROOT / "docs/reference/launcher.md").read_text()
    for command in (run, rrun):
        assert command.main(["--help"]) == 0
        text = capfd.readouterr().out
        assert all(name in text for name in STRATEGY_NAMES)
        for flag in FLAGS:
            assert f"\n  -{flag.names.split()[0]}" in text
            is_ours = (
                flag.field != "ignored_text"
                and flag not in SECTIONS["For horovodrun's command lines"]
            )
            assert f"`-{flag.names.split()[0]}`" in manual or not is_ours
    assert distribute.main(["-h"]) == 0
    text = capfd.readouterr().out
    assert "\n  -H" in text and "\n  -np" not in text


@pytest.mark.parametrize("module", ["run", "rrun", "distribute"])
def test_runs_as_a_module(module):
    text = subprocess.check_output([sys.executable, "-m", f"kungfu.cli.{module}", "-h"], text=True)
    assert text.startswith(f"usage: kungfu-{module} ")
