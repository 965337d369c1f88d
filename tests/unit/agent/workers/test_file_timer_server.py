import asyncio
import json
import os
import signal
import subprocess

from elasticd.agent.workers.file_timer import FileTimerServer

ENABLED = {"TORCHELASTIC_ENABLE_FILE_TIMER": "1"}


def request(pid, scope, expiration_time, number=signal.SIGUSR1):
    fields = {"pid": pid, "scope_id": scope, "expiration_time": expiration_time, "signal": number}
    return json.dumps({"version": 1, **fields}) + "\n"


def test_only_an_expired_timer_of_the_agents_own_descendant_sends_a_signal(tmp_path):
    pipe = tmp_path / "pipe"
    pipe.touch()  # left over from an earlier run

    async def serve(lines):
        emitted = asyncio.Queue()
        server = FileTimerServer(
            ENABLED | {"TORCHELASTIC_TIMER_FILE": str(pipe)}, emitted.put_nowait
        )
        pipe.write_text("".join(lines))
        event = await asyncio.wait_for(emitted.get(), 60)
        server.close()
        assert emitted.empty()
        return event.finding.text

    with subprocess.Popen(["sleep", "60"]) as child:
        lines = [
            "not JSON\n[]\n",
            request(-1, "no such process", 1),
            request(os.getpid(), "not a descendant", 1, signal.SIGWINCH),
            request(child.pid, "released", 1),
            request(child.pid, "released", -1, 0),
            request(child.pid, "without a signal", 1, 0),
            request(child.pid, "no such signal", 1, 999),
            request(child.pid, "later", 1e12),
            request(child.pid, "stuck", 1, signal.SIGTERM),
        ]
        assert "'stuck' has expired" in asyncio.run(serve(lines))
    assert (child.returncode, pipe.exists()) == (-signal.SIGTERM, False)


def test_a_pipe_that_another_program_serves_is_left_alone(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    FileTimerServer({"TORCHELASTIC_TIMER_FILE": str(tmp_path / "pipe")}, print).close()
    assert (tmp_path / "pipe").is_fifo()
