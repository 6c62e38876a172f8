"""Regard in a process that forks, is interrupted, or ends."""

import os
import subprocess
import sys
import textwrap

import pytest

PRELUDE = """
import os, signal, sys, threading, time
import numpy as np
import regard

def ones(tokens, heads=2, size=64):
    return np.ones((tokens, heads, size), np.float32)
"""


def run(script, **variables):
    done = subprocess.run(
        [sys.executable, "-c", PRELUDE + textwrap.dedent(script)],
        env=os.environ | {"OMP_NUM_THREADS": "2"} | variables,
        capture_output=True,
        text=True,
        timeout=100,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


THREADED = {
    "attention": "regard.attention(x, x, x)",
    "rotary": "regard.rotary(x, x, x[:, 0, :32], 0 * x[:, 0, :32])[0]",
    "merge": "regard.merge([x, x], [x[..., 0]] * 2)[0]",
}


@pytest.mark.parametrize("call", THREADED)
def test_a_child_and_its_parent_both_go_on_after_a_fork(call):
    printed = run(f"""
        x = ones(1000)
        {THREADED[call]}
        child = os.fork()
        signal.alarm(30)
        os.write(1, b"%r " % round(float({THREADED[call]}.mean()), 3))  # One write: two share it.
        if child == 0:
            os._exit(0)
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    """)
    assert printed.split() == ["1.0", "1.0"]


@pytest.mark.parametrize(
    ("backend", "tokens"), [("cpu", 8), ("cpu", 600), ("cpu", 50_000), ("sleepy", 8)]
)
def test_the_program_may_end_while_a_daemon_thread_is_in_a_call(backend, tokens):
    printed = run(f"""
        class Sleepy(regard.Backend):
            name = "sleepy"
            capabilities = regard.backends()["cpu"]

            def attend(self, q, k, v, **options):
                time.sleep(0.001)
                return q

        class Lingering:  # Gives the thread time to meet an interpreter that is ending.
            def __del__(self, sleep=time.sleep):
                sleep(0.3)

        def work(x, attention):
            while True:
                attention(x, x, x, backend="{backend}")

        regard.register_backend(Sleepy())
        regard.attention(*[ones(1)] * 3)
        threading.Thread(target=work, args=(ones({tokens}), regard.attention), daemon=True).start()
        time.sleep(0.1)
        sys.lingering = Lingering()
        print("done")
    """)
    assert printed == "done\n"


@pytest.mark.parametrize("threads", ["1", "2"])
@pytest.mark.parametrize(
    ("backend", "queries"), [("cpu", 10**6), ("cpu", 2000), ("reference", 10**4)]
)
def test_ctrl_c_ends_a_call_that_would_take_hours(backend, queries, threads):
    """The arrays repeat one row. A call that was not ended would pass the time limit."""
    keys = 10**9 if backend == "cpu" else 20_000
    printed = run(
        f"""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        q, k = (np.broadcast_to(ones(1, 1, 256), (n, 1, 256)) for n in ({queries}, {keys}))
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            regard.attention(q, k, k, backend="{backend}")
        except KeyboardInterrupt:
            print(round(float(regard.attention(*[ones(500)] * 3).mean()), 3))
        """,
        OMP_NUM_THREADS=threads,
    )
    assert printed == "1.0\n"


def test_a_handler_that_does_not_raise_lets_the_call_finish():
    printed = run("""
        calls = []
        signal.signal(signal.SIGALRM, lambda *_: calls.append(regard.attention(*[ones(300)] * 3)))
        signal.setitimer(signal.ITIMER_REAL, 0.05, 0.05)
        x = ones(12_000)
        out = regard.attention(x, x, x)
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(np.allclose(out, 1), all(np.allclose(each, 1) for each in calls), len(calls) > 0)
    """)
    assert printed == "True True True\n"
