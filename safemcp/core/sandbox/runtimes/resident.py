"""As landlock.py, but the supervisor stays resident, and starts one command after another from a confined thread.

Forking Python twice costs more than a whole `git status`. Landlock and seccomp bind threads, so one thread can take
them on for good and start each command with vfork, which copies nothing. The command then shares that thread's Landlock
domain, and Landlock would let it signal and trace the thread. So the broker judges every signal, as it does on older
kernels, and the supervisor is not dumpable; seccomp refuses ptrace in any case.
"""

import os
import queue
import signal
import subprocess
import threading
import time

from safemcp.core.confine.allowlists import Allowlist
from safemcp.core.policy.policy import Policy
from safemcp.core.process.helper import open_descriptors
from safemcp.core.process.messages import Order, Stdio
from safemcp.core.sandbox import command
from safemcp.core.sandbox.plan import Brokering, Confinement, Shape
from safemcp.core.sandbox.program import complain, find_program
from safemcp.core.sandbox.runtimes.interface import Layers, Prepared, View
from safemcp.core.sandbox.runtimes.landlock import Landlock

# Landlock's rules name inodes, and go stale when the host replaces a file such as ld.so.cache.
_RESIDENCE_SECONDS = 1.0


class Resident(Landlock):
    @staticmethod
    def suits(policy: Policy) -> bool:
        """Its commands get no /proc/self, which some programs need, and share their limits with the supervisor."""
        return bool(policy.commands.programs) and not policy.commands.max_memory and not policy.host_patterns

    def allowlist(self, policy: Policy, layers: Layers) -> Allowlist:
        return super().allowlist(policy, layers._replace(landlock=layers.landlock - {"signals"}))

    def _why_no_tracing(self, landlock: frozenset[str]) -> str:
        return "with `programs` set and no memory limit, a command shares a Landlock domain with its supervisor"

    def brokering(self, shape: Shape, needed: Brokering) -> Brokering:
        """This is for git, whose reading commands are quicker with none."""
        return needed

    def prepare(self, confinement: Confinement) -> Prepared:
        if confinement.shape.tty or not confinement.shape.piped:  # it needs Landlock rules for its own stdio
            return super().prepare(confinement)
        places = command.open_places(confinement, confinement.plan.home)
        command.drop_privileges(confinement.plan)
        command.apply_limits(confinement.plan, self._other_tasks)
        view = self._view(confinement.plan)
        command.confine_supervisor(confinement, places, view)
        return _StartingThread(confinement, places, view)


class _StartingThread(Prepared):
    def __init__(self, confinement: Confinement, places: command.Places, view: View) -> None:
        self.view = view
        self._places = places
        self._orders: queue.SimpleQueue[tuple[Order, Stdio]] = queue.SimpleQueue()
        self._answers: queue.SimpleQueue[int | Exception | None] = queue.SimpleQueue()
        for fd in open_descriptors():
            os.set_inheritable(fd, False)
        for number in command.IGNORED:
            signal.signal(number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        threading.Thread(target=self._serve, args=[confinement], daemon=True).start()
        self.traps = self._answer()
        self.reusable_until = time.monotonic() + _RESIDENCE_SECONDS

    def start(self, order: Order, stdio: Stdio) -> int | None:
        command.change_directory(order.cwd, self._places)
        self._orders.put((order, stdio))
        try:
            self.pid = self._answer() or 0
        except OSError as error:
            return complain(order, error, stdio[2].fd)
        return None

    def _answer(self) -> int | None:
        answer = self._answers.get()
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _serve(self, confinement: Confinement) -> None:
        try:
            self._answers.put(command.confine_thread(confinement, self._places, self.view, traps=True))
        except Exception as error:
            self._answers.put(RuntimeError(f"confining the command failed: {error}"))
            return
        while True:
            order, (stdin, stdout, stderr) = self._orders.get()
            try:
                process = subprocess.Popen(
                    order.argv,
                    executable=find_program(order),
                    env=order.env,
                    stdin=stdin.fd,
                    stdout=stdout.fd,
                    stderr=stderr.fd,
                    close_fds=False,
                    start_new_session=True,
                )
                process.returncode = 0  # or subprocess would reap it, which is the supervisor's job
                self._answers.put(process.pid)
            except Exception as error:
                self._answers.put(error)
