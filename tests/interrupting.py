"""Runs a command in another process, and interrupts it as it writes a file."""

import multiprocessing
import os
import resource
import signal
from contextlib import contextmanager
from pathlib import Path

from commands import mmunified

# A server imports the package once. A plain fork would inherit dead thread pools.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["mmunified.workflows.train", "matplotlib.figure"])


def die(partial, pipe):
    os.truncate(partial, 100)
    os.kill(os.getpid(), signal.SIGKILL)


def fill_disk(room, partial, pipe):
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))


def pause(partial, pipe):
    pipe.send("paused")
    signal.pause()


def _work(words, name, number, action, pipe):
    replace, names = os.replace, []

    def watched(partial, path):
        names.append(Path(path).name)
        if names[-1] == name and names.count(name) == number:
            action(partial, pipe)
        replace(partial, path)

    os.replace = watched
    pipe.send(mmunified(*words))


@contextmanager
def interrupted(words, name, number, action):
    """Calls ``action`` just before the ``number``th file called ``name`` appears.

    Gives the first thing sent, by default the command's status and output, or else the exit code.
    """
    reader, writer = _CONTEXT.Pipe(duplex=False)
    process = _CONTEXT.Process(target=_work, args=(words, name, number, action, writer))
    process.start()
    writer.close()
    try:
        try:
            answer = reader.recv()
        except EOFError:
            process.join()
            answer = process.exitcode
        yield answer
    finally:
        process.kill()
        process.join()
