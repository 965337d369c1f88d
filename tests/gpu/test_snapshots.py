"""Checks that a snapshot from a GPU is pinned and never torn, and measures what it costs."""

import statistics

import pytest

from tests.gpu import rig

COMMON = """
    import copy, shutil, statistics
    from elasticd.trainer import Checkpointer, Replicated, load
    from elasticd.trainer.checkpoint.gpu import cuda, pinning
    from elasticd.trainer.checkpoint.stager import Stager

    ON_GPU = DEVICE == "cuda"

    def build(gigabytes, **options):
        '''Returns a model and its AdamW, which together have that size after the first step.'''
        torch.manual_seed(0)
        side = int((gigabytes * 1e9 / 12 / 40) ** 0.5) | 1  # odd, so that tensors span chunks
        model = torch.nn.ParameterList(torch.randn(side, side, device=DEVICE) for _ in range(40))
        for parameter in model:
            parameter.grad = torch.randn_like(parameter)
        optimizer = torch.optim.AdamW(model.parameters(), fused=True, **options)
        return model, optimizer

    def tensors_of(model, optimizer):
        moments = [value for state in optimizer.state.values() for value in state.values()]
        return [tensor.detach() for tensor in (*model, *moments)]

    def fingerprint(model, optimizer):
        return [tensor.view(torch.int32).sum().item() for tensor in tensors_of(model, optimizer)]

    def mark():
        '''Returns the moment at which the device reaches this point.'''
        if not ON_GPU:
            return time.monotonic()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def seconds(began, ended):
        synchronize()
        return began.elapsed_time(ended) / 1000 if ON_GPU else ended - began

    def timed(work):
        began = mark()
        result = work()
        return seconds(began, mark()), result

    staged, mapped = [], []  # whether CUDA takes each buffer for pinned; each buffer's seconds
    stage, map_buffer = Stager.stage, pinning.BufferMapper._map

    def stage_and_note(stager, payload, buffer, on_done):
        ends = (0, len(buffer.memory) - 1)
        views = [torch.frombuffer(buffer.memory, dtype=torch.uint8, offset=n) for n in ends]
        staged.append(ON_GPU and buffer.is_pinned and all(view.is_pinned() for view in views))
        stage(stager, payload, buffer, on_done)

    def map_and_note(*args):
        began = time.monotonic()
        buffer = map_buffer(*args)
        mapped.append(time.monotonic() - began)
        return buffer

    Stager.stage, pinning.BufferMapper._map = stage_and_note, map_and_note
"""
TIMED = """
    import torch.distributed.checkpoint as dcp

    model, optimizer = build(float(sys.argv[1]))
    state = {"model": model, "optimizer": optimizer}
    matrix = torch.randn([8192 if ON_GPU else 256] * 2, device=DEVICE)
    checkpointer = Checkpointer("run", state, checkpoint_every=10**6, keep=1)
    restore_s, step = timed(checkpointer.restore)
    if ATTEMPT:
        note(restore_s=restore_s, step=step, fingerprint=fingerprint(model, optimizer))
        blocked_s = []
        for _ in range(2):
            saved = {name: value.state_dict() for name, value in state.items()}
            stall_s, saving = timed(lambda: dcp.async_save(saved, checkpoint_id="dcp"))
            blocked_s.append(stall_s)
            saving.result()
            shutil.rmtree("dcp")
            note(async_save_s=blocked_s)
        signal.pause()

    live = tensors_of(model, optimizer)
    target = torch.empty(live[0].shape, pin_memory=ON_GPU)
    bare_copy_s, _ = timed(lambda: [target.copy_(t, non_blocking=True) for t in live * 3])
    marks, snapshots, pinning_steps = [], {}, 0
    while len(staged) < 5:
        step += 1
        began = mark()
        for _ in range(4):
            matrix @ matrix
        optimizer.step()
        count, counted_s, stepped = len(staged), checkpointer._stalled_s, mark()
        checkpointer.step_done(step)
        marks.append((began, stepped, mark()))
        pinning_steps += len(mapped) < 3
        if len(staged) > count:
            snapshots[step] = {
                "stall_s": seconds(*marks[-1][1:]),
                "counted_s": checkpointer._stalled_s - counted_s,
            }
        elif step % 10 == 0:
            synchronize()  # as a script does to log its loss
    steps_s = [seconds(began, stepped) for began, stepped, _ in marks]
    note(
        step=step,
        fingerprint=fingerprint(model, optimizer),
        pid=os.getpid(),
        figures={
            "state_bytes": sum(tensor.nbytes for tensor in tensors_of(model, optimizer)),
            "pinned": staged,
            "map_and_pin_s": mapped,
            "snapshots": snapshots,
            "bare_copy_s": bare_copy_s,
            "first_step_done_s": seconds(*marks[0][1:]),
            "step_s": statistics.median(steps_s),
            "longest_step_while_pinning_s": max(steps_s[1:pinning_steps], default=None),
            "checksum_s": checkpointer._snapshot_client.plan.checksum_s,
        },
    )
    until_file("die")
    os.kill(os.getpid(), signal.SIGKILL)
"""
CHANGES_AFTER_STEP_DONE = """
    side_stream = torch.cuda.Stream() if ON_GPU else None

    def in_place():
        for tensor in reversed(tensors_of(model, optimizer)):  # the last is copied last
            tensor.add_(1)

    def on_side_stream():
        with torch.cuda.stream(side_stream):
            in_place()

    def eager():
        optimizer.step()

    def replay():
        graph.replay() if ON_GPU else optimizer.step()

    pin = cuda.CudaDevice.pin
    for name, change, overlap in [
        ("eager", eager, False),
        ("graph replay", replay, False),
        ("in place", in_place, False),
        ("side stream", on_side_stream, False),
        ("unfinished side stream", in_place, False),
        ("failed pinning", in_place, False),
        ("overlap, eager", eager, True),
        ("overlap, broken promise", in_place, True),
    ]:
        model, optimizer = build(float(sys.argv[1]), capturable=ON_GPU)
        model.register_buffer("strided", torch.randn(5000, 4001, device=DEVICE).t())
        state = {"model": model, "optimizer": optimizer}
        optimizer.step()
        if change is replay and ON_GPU:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                optimizer.step()
        cuda.CudaDevice.pin = pin
        if name == "failed pinning":
            cuda.CudaDevice.pin = lambda device, address, size: pin(device, 0, size)
        checkpointer = Checkpointer("run", state, checkpoint_every=1, overlap_copy=overlap)
        checkpointer.restore()
        expected = [tensor.clone() for tensor in (*tensors_of(model, optimizer), model.strided)]
        if name == "unfinished side stream":
            expected[0] += 1
            synchronize()
            with torch.cuda.stream(side_stream):
                ON_GPU and torch.cuda._sleep(3 * 10**9)  # 2 s, well below the wait's limit
                model[0].data.add_(1)
        checkpointer.step_done(1)
        change()
        synchronize()
        device_stall_s = checkpointer._stager.device_stalled_s()
        checkpointer._release()
        model.strided.zero_()
        load("run", state)
        is_intact = all(map(torch.equal, expected, (*tensors_of(model, optimizer), model.strided)))
        note(name=name, is_intact=is_intact, is_pinned=staged[-1], device_stall_s=device_stall_s)
        shutil.rmtree("run")
"""
CAPTURES_WHILE_PINNING = """
    model, optimizer = build(float(sys.argv[1]))
    optimizer.step()
    total = torch.zeros(1, device=DEVICE)
    checkpointer = Checkpointer("run", {"model": model, "optimizer": optimizer}, keep=1)
    checkpointer.step_done(1)  # asks for the buffers
    captures = 0
    while len(mapped) < 3 or not captures:
        if ON_GPU:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                total += 1
                time.sleep(0.1)
            graph.replay()
        else:
            total += 1
            time.sleep(0.1)
        captures += 1
    checkpointer.step_done(2)
    note(captures=captures, total=total.item(), pinned=staged, map_and_pin_s=mapped)
    signal.pause()
"""
REPLICAS = """
    from elasticd.trainer.checkpoint.digest import digest

    dist.init_process_group(BACKEND)
    model, optimizer = build(float(sys.argv[1]))
    unequal = torch.nn.Parameter(torch.randn(2000, 2000, device=DEVICE))
    unequal.data[1234, 567] += RANK
    state = {"model": Replicated(model), "optimizer": optimizer, "unequal": Replicated(unequal)}
    checkpointer = Checkpointer("run", state, checkpoint_every=10**6, keep=1)
    step, steps, total = checkpointer.restore(), [], torch.zeros(1, device=DEVICE)
    while not total.item():
        optimizer.step()
        step, count = step + 1, len(staged)
        stall_s, _ = timed(lambda: checkpointer.step_done(step))
        first_s = stall_s if step == 1 else first_s
        steps += [step] * (len(staged) - count)
        time.sleep(0.02)
        dist.all_reduce(total.fill_(len(steps) >= 4))
    chunks = checkpointer._saver._planner._layout.chunks
    samples = [model[0].detach().to(dtype) for dtype in (torch.float32, torch.bfloat16, torch.bool)]
    note(
        steps=steps,
        first_step_done_s=first_s,
        per_rank=sorted({chunk.path[0] for chunk in chunks if chunk.is_per_rank} - {""}),
        digests_match_cpu=all(digest(sample) == digest(sample.cpu()) for sample in samples),
    )
    signal.pause()
"""
BUSY_STREAMS = """
    import threading
    from elasticd.trainer.checkpoint.gpu import streams

    streams.FIRST_TIMEOUT_S = 1.0
    dist.init_process_group(BACKEND)
    groups = [dist.new_group(), dist.new_group()]  # one for each direction
    model, optimizer = build(0.01)
    optimizer.step()
    state = {"model": Replicated(model), "optimizer": optimizer}
    sent, received, total = (torch.zeros(1, device=DEVICE) for _ in range(3))
    for source, group in enumerate(groups):  # connects the ranks
        (dist.send if RANK == source else dist.recv)(sent, 1 - RANK, group=group)
    total += 1
    capturing, saved = threading.Event(), threading.Event()

    def capture():
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            total.add_(1)
            capturing.set()
            saved.wait()

    with Checkpointer("run", state, checkpoint_every=1) as checkpointer:
        checkpointer.step_done(1)
        if ON_GPU:
            graph = torch.cuda.CUDAGraph()
            (thread := threading.Thread(target=capture, daemon=True)).start()
            capturing.wait()
            checkpointer.step_done(2)
            saved.set()
            thread.join()
            graph.replay()
        note(total=total.item())
        stalls_s = []
        for step in range(3, 7):
            receive = dist.irecv(received, 1 - RANK, group=groups[1 - RANK])
            began = time.monotonic()
            checkpointer.step_done(step)
            stalls_s.append(time.monotonic() - began)
            dist.isend(sent, 1 - RANK, group=groups[RANK]).wait()
            receive.wait()
    note(stalls_s=stalls_s)
    os._exit(0)
"""
ABORTED = """
    from datetime import timedelta

    dist.init_process_group(BACKEND)
    group = dist.new_group(timeout=timedelta(seconds=10))
    weight = torch.ones(1 << 20, device=DEVICE)
    dist.all_reduce(weight, group=group)
    checkpointer = Checkpointer("run", {"weight": weight}, checkpoint_every=1)
    checkpointer.step_done(1)
    if RANK == 1:
        until_file("refused")
        os._exit(0)
    try:
        dist.all_reduce(weight, group=group)  # with NCCL, it returns at once, and is aborted later
        checkpointer.step_done(2)
    except RuntimeError as error:
        note(error=str(error), staged=len(staged))
    open("refused", "w").close()
    os._exit(0)
"""


def finding_kinds(agent):
    return [finding["kind"] for finding in agent.events("finding")]


@pytest.mark.timeout(300)
def test_the_stall_at_10_gb_beside_async_save_and_a_restore_from_memory(ranks, launcher, record):
    script = ranks.script(COMMON + TIMED)
    (agent,) = ranks.start(script, rig.sized(10, in_rehearsal=0.01), count=1)
    (trained,) = launcher.notes(1)
    figures = trained["figures"]
    record(figures)
    status = agent.status(lambda status: status["checkpoint"]["memory_step"] == trained["step"])
    interval = status["checkpoint"]["snapshot_every"]
    record(snapshot_every=interval, seconds=status["time"]["seconds"])
    launcher.touch("die")
    restored = launcher.notes(1, attempt=1)[0]
    record(restore_s=restored["restore_s"], restored=agent.nth("restored", 1))
    for count in (2, 3):
        record(async_save_s=launcher.notes(count, attempt=1)[-1]["async_save_s"])
    record(findings=agent.events("finding"), incidents=agent.events("incident"))

    assert agent.nth("restored", 1)["tier"] == "memory"
    assert (restored["step"], restored["fingerprint"]) == (trained["step"], trained["fingerprint"])
    assert interval > 1
    if not rig.IS_REHEARSAL:
        assert all(figures["pinned"])
        assert "snapshot_not_pinned" not in finding_kinds(agent)
        stall_s, counted_s = (
            statistics.median(snapshot[name] for snapshot in figures["snapshots"].values())
            for name in ("stall_s", "counted_s")
        )
        assert counted_s == pytest.approx(stall_s, rel=0.2)
        assert stall_s < 2 * figures["bare_copy_s"]
        assert stall_s / (interval * figures["step_s"]) < 0.03


def test_no_change_after_step_done_tears_a_snapshot(ranks, launcher, record):
    script = ranks.script(COMMON + CHANGES_AFTER_STEP_DONE)
    ((status, output),) = ranks.run_without_agent(script, rig.sized(1, in_rehearsal=0.001))
    results = {note.pop("name"): note for note in launcher.notes()}
    record(results)
    assert status == 0, output[-4000:]
    torn = [name for name, result in results.items() if not result["is_intact"]]
    # The broken promise shows that the state is large enough to lose a race.
    assert torn == rig.sized(["overlap, broken promise"], in_rehearsal=[])
    if not rig.IS_REHEARSAL:
        unpinned = [name for name, result in results.items() if not result["is_pinned"]]
        assert (unpinned, output.count("cannot pin")) == (["failed pinning"], 1)
        assert results["overlap, eager"]["device_stall_s"] > 0.005


def test_pinning_does_not_break_the_capture_of_a_cuda_graph(ranks, launcher, record):
    script = ranks.script(COMMON + CAPTURES_WHILE_PINNING)
    (agent,) = ranks.start("--max-restarts", 0, script, rig.sized(2, in_rehearsal=0.01), count=1)
    (result,) = launcher.notes(1)
    record(result)
    assert result["total"] == result["captures"]
    assert result["pinned"] == [not rig.IS_REHEARSAL]
    assert "snapshot_not_pinned" not in finding_kinds(agent)


def test_two_ranks_compare_replicas_on_the_device_and_take_the_same_steps(ranks, launcher, record):
    script = ranks.script(COMMON + REPLICAS)
    leader, _ = ranks.start("--max-restarts", 0, script, rig.sized(2, in_rehearsal=0.01))
    results = launcher.notes(2)
    record(ranks=results)
    assert results[0]["steps"] == results[1]["steps"]
    assert [result["per_rank"] for result in results] == [["unequal"]] * 2
    assert all(result["digests_match_cpu"] for result in results)
    leader.status(lambda status: status["checkpoint"]["memory_step"] == results[0]["steps"][-1])


def test_a_step_that_the_watchdog_has_aborted_is_not_saved(ranks, launcher, record):
    env = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "2", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100"}
    results = ranks.run_without_agent(ranks.script(COMMON + ABORTED), count=2, env=env)
    record(notes=launcher.notes(), outputs=[output[-4000:] for _, output in results])
    (result,) = launcher.notes()
    assert result["staged"] == 1
    assert rig.sized("is not saved", in_rehearsal="Timed out") in result["error"]


def test_a_snapshot_breaks_neither_an_early_receive_nor_a_capture(ranks, launcher, record):
    try:
        ranks.run_to_success(ranks.script(COMMON + BUSY_STREAMS), count=2)
    finally:
        record(notes=launcher.notes())
    totals = [note["total"] for note in launcher.notes() if "total" in note]
    assert totals == [rig.sized(2, in_rehearsal=1)] * 2
    # The first stall shows that NCCL's stream is among those that the snapshot waits for.
    first_stalls_s = [note["stalls_s"][0] for note in launcher.notes() if "stalls_s" in note]
    assert rig.IS_REHEARSAL or max(first_stalls_s) > 0.9
