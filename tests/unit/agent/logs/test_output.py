"""Log files, line prefixes and the console's buffer."""

import os
import threading

from elasticd.agent.logs.console import Console
from elasticd.agent.logs.pump import OutputPump, OutputRoute
from elasticd.agent.logs.rotating_file import RotatingFile
from tests.harness import wait_until


def test_a_rotating_file_keeps_the_newest_bytes(tmp_path):
    file = RotatingFile(tmp_path / "log", 1000)
    data = b"".join(b"%d\n" % number for number in range(3000))
    for start in range(0, len(data), 777):
        file.write(data[start : start + 777])
    kept = (tmp_path / "log.1").read_bytes() + (tmp_path / "log").read_bytes()
    assert data.endswith(kept)
    assert 500 <= len(kept) <= 1000


def test_a_line_that_comes_in_pieces_gets_one_prefix():
    shown = []
    output = OutputPump(OutputRoute(write_console=shown.append, prefix=b"[0]:"))
    os.write(output.write_fd, b"one\nprompt> ")
    wait_until(lambda: b"".join(shown).endswith(b"prompt> "))
    os.write(output.write_fd, b"answer\nlast")
    os.close(output.write_fd)
    assert output.eof.wait(60)
    assert b"".join(shown) == b"[0]:one\n[0]:prompt> answer\n[0]:last"


def test_a_stuck_console_drops_output_and_says_how_much():
    read_end, write_end = os.pipe()
    console = Console(write_end)
    for _ in range(200):
        console.write_worker_output(b"@" * 65536)
    console.write_agent_message("elasticd: still shown\n")
    received = []
    reader = threading.Thread(
        target=lambda: received.extend(iter(lambda: os.read(read_end, 1 << 20), b""))
    )
    reader.start()
    console.flush(60)
    os.close(write_end)
    reader.join()
    text = b"".join(received).decode()
    assert "still shown" in text
    assert f"{200 * 65536 - text.count('@')} bytes went to the logs only" in text
    assert text.count("@") < 5 << 20
