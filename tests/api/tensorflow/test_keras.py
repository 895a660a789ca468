"""TensorFlow and Keras. Importing them is slow, so each job runs many checks, from ranks/."""

import gc
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
from importlib.machinery import PathFinder
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from kungfu.elastic._data import epoch_order
from support.checks import each_check, run_checks
from support.jobs import identity, job_environment, launch, rank_command

RANKS = Path(__file__).with_name("ranks")
NEEDS = {"tensorflow": {"tensorflow"}, "torch": {"torch"}, "jax": {"jax", "scipy"}}

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300)]


def environment(backend, tmp_path):
    return {
        "KERAS_BACKEND": backend,
        "KERAS_HOME": str(tmp_path),
        "KUNGFU_TIMEOUT": "100s",
        "CUDA_VISIBLE_DEVICES": "",
        "JAX_PLATFORMS": "cpu",
        "XLA_FLAGS": "--xla_backend_optimization_level=0",
        # With one thread, two blocking ops that ran in different orders would never end.
        "TF_NUM_INTEROP_THREADS": "1",
        "TF_NUM_INTRAOP_THREADS": "1",
        "TF_CPP_MIN_LOG_LEVEL": "3",
    }


def import_keras():
    """As if only its back end were installed. It would otherwise import all that it finds."""
    hidden = {"matplotlib", "pandas", "sklearn"}.union(*NEEDS.values())
    hidden -= NEEDS[os.environ["KERAS_BACKEND"]]

    class Finder(PathFinder):
        @classmethod
        def find_spec(cls, name, *rest):
            return None if name in hidden else super().find_spec(name, *rest)

    sys.meta_path[sys.meta_path.index(PathFinder)] = Finder
    sys.path.append(str(RANKS))
    gc.disable()
    import keras  # noqa: F401

    gc.freeze()
    gc.enable()


def import_on_an_unfit_version():
    """Removes a private name from each framework, in the order in which they are probed."""
    import keras

    def refuses(owner, name, framework):
        original = vars(owner)[name]
        delattr(owner, name)
        with pytest.raises(ImportError, match=rf"needs .*{name}, which {framework} \d.* lacks"):
            import kungfu.tensorflow.callbacks  # noqa: F401
        setattr(owner, name, original)

    if keras.backend.backend() == "tensorflow":
        refuses(sys.modules["tensorflow"].Operation, "_get_control_flow_context", "tensorflow")
    if keras.backend.backend() == "jax":
        refuses(sys.modules["jax._src.dispatch"].RuntimeTokenSet, "clear", "jax")
    refuses(keras.layers.BatchNormalization, "_moments", "keras")


def fork_two_ranks(modules, checks):
    """Forks two ranks, which then share one import. Rank 1 ends with 1, for drift at exit."""
    import_keras()
    if not (prober := os.fork()):
        return import_on_an_unfit_version()
    pids = []
    for rank in (0, 1):
        if not (pid := os.fork()):
            signal.alarm(280)
            os.environ.update(identity(rank, [0, 0], os.environ["KERAS_HOME"]))
            namespace = {k: v for name in modules for k, v in vars(__import__(name)).items()}
            run_checks(namespace, checks)
            return namespace["end_before_drift_is_raised"]()
        pids.append(pid)
    assert [os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) for pid in pids] == [0, 1]
    assert os.waitpid(prober, 0)[1] == 0


def checks_on(backend, *own_modules):
    modules = [*own_modules, "training", "decentralised", "replicas"]

    @each_check(*(RANKS / f"{name}.py" for name in modules))
    def test(checks):
        with tempfile.TemporaryDirectory() as home:
            done = subprocess.run(
                rank_command(fork_two_ranks, [modules, checks]),
                env=job_environment(environment(backend, home)),
                capture_output=True,
                text=True,
                timeout=290,
            )
        assert done.returncode == 0, done.stderr[-8000:]
        assert "learning rate is 3 on rank 0 and 4 on rank 1" in done.stderr, done.stderr[-8000:]

    return test


test_on_tensorflow = checks_on("tensorflow", "ops", "horovod_tensorflow", "option_pairs")
test_on_torch = checks_on("torch", "option_pairs")
# JAX compiles anew for each pair of options, so those are left to `make jax-pairs`.
test_on_jax = checks_on("jax", *os.environ.get("KUNGFU_TEST_ON_JAX", "").split())


def elastic_worker(name, *arguments):
    import_keras()
    runpy.run_path(str(RANKS / "elastic.py"))[name](*arguments)


@pytest.mark.parametrize("backend", NEEDS)
def test_fit_through_resizes_and_a_kill_matches_one_process(backend, tmp_path):
    # An epoch's last step has one sample, which leaves all ranks but one without.
    random, batch, epochs = np.random.default_rng(0), 4, 3
    x, y = random.normal(size=(13, 4)), random.normal(size=(13, 2))
    arguments = "fit_through_changes", x.tolist(), y.tolist(), batch, epochs
    flags = "-np", "1", "-min-np", "1", "-max-np", "3"
    env = environment(backend, tmp_path)
    done = launch(elastic_worker, [3], *arguments, flags=flags, env=env, timeout=290)
    *entries, end = [
        json.loads(line[line.index("{") :]) for line in done.stdout.splitlines() if "event" in line
    ]
    assert [(e["size"], e["step"]) for e in entries] == [(1, 0), (3, 2), (2, 4), (1, 8)]

    x, w, velocity = np.column_stack([x, np.ones(len(x))]), np.zeros((5, 2)), 0
    for epoch in range(epochs):
        order = epoch_order(len(x), True, 0, epoch)
        for rows in (order[start : start + batch] for start in range(0, len(x), batch)):
            velocity = 0.5 * velocity - 0.1 * 2 * x[rows].T @ (x[rows] @ w - y[rows]) / y[rows].size
            w += velocity
    assert_allclose(end["weights"], w, atol=1e-5)


def test_callbacks_and_a_second_compile_survive_a_join_and_a_kill(tmp_path):
    # JAX has the most ways to go wrong: it trains on copies, and cleans up as a resize unwinds.
    flags = "-np", "1", "-min-np", "1", "-max-np", "3"
    env = environment(os.environ.get("KERAS_BACKEND", "jax"), tmp_path)
    done = launch(elastic_worker, [3], "fine_tune", flags=flags, env=env, timeout=290)
    assert done.stdout.count("as in one process") == 2
