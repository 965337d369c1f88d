"""A warm worker behaves like a cold one, whatever the script does before its imports."""

import os
import signal
import subprocess
import textwrap

import pytest

from tests.harness import need_program
from tests.warm import Environment, restart

HOST = """
    import types
    FLAG, OPTIONS, STATE, _mode = False, {"inner": {}}, types.SimpleNamespace(size=1), "usual"
    def function(): return "original"
    def configure(mode): globals().update(_mode=mode)
    def mode(): return _mode
    LEVEL = 0
    class Thing:
        size = 0
        def __len__(self): return 1
"""
# Each case is a package: the script's code before the import, the package's source, and an
# expression whose value must be the same in cold and warm workers. The package is imported as `p`.
# The first group uses something that the script has changed.
LEFT_OUT = {
    "patched": ("host.function = lambda: 'patched'", "from host import function", "p.function()"),
    "starred": ("", "from host import *", "p.function()"),
    "flagged": ("host.FLAG = True", "import host as h; X = h.FLAG", "p.X"),
    "option": ("host.OPTIONS['inner']['a'] = 1", "import host; X = str(host.OPTIONS)", "p.X"),
    "field": ("host.STATE.size = 2", "from host import STATE; X = STATE.size", "p.X"),
    "configured": ("host.configure('fast')", "import host; X = host.mode()", "p.X"),
    "method": ("host.Thing.__len__ = lambda _: 2", "import host; X = len(host.Thing())", "p.X"),
    "instance": ("host.Thing.size = 3", "from holder import THINGS; X = THINGS[0].size", "p.X"),
    "indirect": ("host.LEVEL = 4", "import holder; X = holder.renamed.LEVEL", "p.X"),
    "builtin": ("builtins.round = lambda x: 'mine'", "X = round(1.5)", "p.X"),
    "stubbed": (
        "sys.modules['optional'] = None",
        "try: import optional; X = 'found'\nexcept ImportError: X = 'missing'",
        "p.X",
    ),
}
LEFT_OUT_FOR_THEIR_EFFECT = {
    "logs": (
        "logging.basicConfig(level=logging.INFO)",
        "import logging; logging.basicConfig(level=logging.ERROR)",
        "[logging.root.level, len(logging.root.handlers)]",
    ),
    "leveled": (
        "logging.getLogger('leveled').setLevel(40)",
        "import logging; logging.getLogger('leveled').setLevel(20)",
        "logging.getLogger('leveled').level",
    ),
    "draws": ("random.seed(1)", "import random; X = random.random()", "[p.X, random.random()]"),
    "seeds": ("", "import random; random.seed(2)", "random.random()"),
    "handles": (
        "signal.signal(signal.SIGUSR2, signal.SIG_DFL)",
        "import signal; signal.signal(signal.SIGUSR2, signal.SIG_IGN)",
        "signal.getsignal(signal.SIGUSR2)",
    ),
    "parses": ("sys.argv.append('--fast')", "import sys; X = '--fast' in sys.argv", "p.X"),
    "patcher": ("", "import os, host; os.getenv('RANK'); host.FLAG = 'by patcher'", "0"),
    "after_patcher": ("", "import host; X = host.FLAG", "p.X"),
    "hooked": (
        "sys.meta_path.insert(0, Hook())",
        "import optional",
        "[name for name in Hook.asked if name == 'optional']",
    ),
}
# These imports are preloaded.
SHARED = {
    "unseen": ("seen = 'unseen' in sys.modules", "", "seen"),
    "unrelated": ("host.FLAG = True; random.seed(1)", "import host; X = host.mode()", "p.X"),
    "variable": ("os.environ['A'] = 'a'", "import os; X = os.getenv('A')", "p.X"),
    "overwrites": (
        "os.environ['B'] = 'script'",
        "import os; os.environ['B'] = 'p'",
        "os.getenv('B')",
    ),
    "exports": (
        "early = os.getenv('C')",
        "import os; os.environ['C'] = 'c'",
        "[early, os.getenv('C')]",
    ),
    "filters": (
        "warnings.simplefilter('ignore')",
        "import warnings; warnings.simplefilter('always', UserWarning)",
        "[entry[0] for entry in warnings.filters]",
    ),
    "wraps": (
        "early = host.function",
        "import host; host.function = lambda: 'wrapped'",
        "[early(), host.function()]",
    ),
    "replaces": (
        "import optional as early",
        "import sys, types; sys.modules['optional'] = types.ModuleType('other')",
        "[early.__name__, __import__('optional').__name__]",
    ),
    "searches": ("sys.path.insert(0, '/first')", "import sys; X = sys.path[0]", "p.X"),
    "extends": ("", "import sys; sys.path.insert(0, '/vendored')", "sys.path[:2]"),
    "located": ("os.chdir('inner')", "import os; X = os.getcwd()", "[p.X, os.chdir('..')]"),
    "same_name": ("host.Thing._lock = 1", "class Own: _lock = 2\nX = Own()._lock", "p.X"),
}
SCRIPT = """
import builtins, logging, random, warnings, host, holder
class Hook:
    asked = []
    def find_spec(self, name, *_):
        self.asked.append(name)
facts, shared = {}, []
"""


@pytest.fixture
def env(launcher):
    (launcher.folder / "inner").mkdir()
    holder = "import host as renamed; THINGS = [renamed.Thing()]"
    return Environment(launcher, {"host": HOST, "holder": holder, "optional": ""})


@pytest.mark.parametrize(
    ("cases", "are_shared"), [(LEFT_OUT, False), (LEFT_OUT_FOR_THEIR_EFFECT, False), (SHARED, True)]
)
def test_a_warm_worker_sees_what_the_cold_one_saw(launcher, env, cases, are_shared):
    script = SCRIPT
    for name, (first, package, fact) in cases.items():
        env.install(name, f"{package}\nimport os; IMPORT_PID = os.getpid()")
        script += f"{first}\nimport {name} as p\nfacts['{name}'] = {fact}\n"
        script += f"shared += ['{name}'] * (p.IMPORT_PID != os.getpid())\n"
    agent = env.start(script + "note(pid=os.getpid(), facts=facts, shared=shared); signal.pause()")
    cold = launcher.notes(2)
    env.wait_until_warm(agent)
    warm = restart(launcher)
    assert [event["start"] for event in agent.events("generation")] == ["cold", "warm"]
    assert [note["facts"] for note in warm] == [note["facts"] for note in cold]
    assert warm[0]["shared"] == (list(cases) if are_shared else [])


@pytest.mark.parametrize("change", ["host.FLAG = 'resumed'", "os.environ['FLAG'] = 'resumed'"])
def test_a_change_that_only_a_restart_makes_leads_to_a_free_cold_start(launcher, env, change):
    env.install("reader", "import host, os; X = host.FLAG or os.getenv('FLAG')")
    script = f"""
        import host
        if os.path.exists("notes.jsonl") and int(os.environ["ELASTICD_GENERATION"]) > 1:
            {change}
        import reader
        note(pid=os.getpid(), x=reader.X, attempt=int(os.environ["ELASTICD_GENERATION"]) - 1)
        signal.pause()
    """
    agent = env.start(script, max_restarts=2)
    notes = launcher.notes(2)
    env.wait_until_warm(agent)
    os.kill(notes[0]["pid"], signal.SIGKILL)
    assert [note["x"] for note in launcher.notes(2, attempt=2)] == ["resumed"] * 2
    assert "reader was preloaded with another" in agent.events("incident")[1]["evidence"]
    env.wait_until_warm(agent, "reader")
    assert [note["x"] for note in restart(launcher, attempt=3)] == ["resumed"] * 2
    assert agent.nth("generation", 4)["start"] == "warm"


def test_the_imports_that_a_script_begins_with_have_the_same_effects(launcher, env):
    env.install("first", "import os, sys; os.environ['D'] = 'd'; sys.path.append('/vendored')")
    second = "import os, sys; X = [os.getenv('D'), sys.path[-1]]; IMPORT_PID = os.getpid()"
    env.install("second", second)
    script = """
        import second
        note(pid=os.getpid(), x=second.X, import_pid=second.IMPORT_PID)
        signal.pause()
    """
    agent = env.start(script, opening="import first\n")
    launcher.notes(2)
    agent.warm()
    for note in restart(launcher):
        assert (note["x"], note["import_pid"] != note["pid"]) == (["d", "/vendored"], True)
    assert len(agent.events("incident")) == 1


def test_generators_without_a_seed_differ_and_seeded_ones_stay(launcher, env):
    env.add_test_packages()
    env.install(
        "generators",
        """
        import os, random, numpy.random as npr
        from numpy.random import default_rng
        IMPORT_PID = os.getpid()
        FREE = [random.Random(), default_rng(), npr.RandomState(), default_rng().spawn(1)[0]]
        SEEDED = [random.Random(1), default_rng(1), npr.RandomState(1), random.Random()]
        SEEDED[-1].seed(1)
        """,
    )
    env.install("drawn", "import random; X = random.Random().random()")
    env.install("drawn_by_numpy", "import numpy; X = numpy.random.default_rng().random()")
    env.install("named", "import uuid; X = uuid.uuid4().hex")
    agent = env.start("""
        import generators, drawn, drawn_by_numpy, named, random
        random.seed(0)
        import rich.style
        free = [g.random() for g in generators.FREE] + [drawn.X, drawn_by_numpy.X, named.X]
        seeded = [g.random() for g in [*generators.SEEDED, random]]
        shared = generators.IMPORT_PID != os.getpid()
        note(pid=os.getpid(), free=free, seeded=seeded, shared=shared)
        signal.pause()
    """)
    launcher.notes(2)
    assert env.wait_until_warm(agent)["left_out"].keys() == {"drawn", "drawn_by_numpy", "named"}
    assert all(note["shared"] for attempt in (1, 2) for note in restart(launcher, attempt))
    notes = launcher.notes()
    assert len({draw for note in notes for draw in note["free"]}) == 6 * 7
    assert len({tuple(note["seeded"]) for note in notes}) == 1


@pytest.mark.full
def test_torchs_settings_reach_an_import_and_torch_stays_preloaded(launcher, env):
    env.add_test_packages()
    env.install("typed", "import os, torch; X = str(torch.ones(1).dtype); IMPORT_PID = os.getpid()")
    env.install("threads", "import torch; X = torch.get_num_threads()")
    env.install("binds", "from torch.utils.checkpoint import checkpoint as X")
    script = """
        import logging, torch, torch.distributed, torch.utils.checkpoint
        logging.basicConfig(level=logging.INFO)
        torch.distributed.init_process_group("gloo")
        torch.manual_seed(0)
        torch.set_num_threads(3)
        torch.optim.AdamW(torch.nn.Linear(1, 1).parameters()).step()  # imports torch._dynamo
        torch.set_default_dtype(torch.float64)
        torch.utils.checkpoint.checkpoint = len
        import typed, threads, binds
        facts = [typed.X, threads.X, binds.X is len, torch.rand(1).item()]
        note(pid=os.getpid(), facts=facts, shared=typed.IMPORT_PID != os.getpid())
        signal.pause()
    """
    agent = env.start(script, workers=1)
    [cold] = launcher.notes(1)
    assert env.wait_until_warm(agent, "binds")["left_out"].keys() == {"threads", "binds"}
    [warm] = restart(launcher, workers=1)
    assert (warm["facts"], warm["shared"]) == (cold["facts"], True)


def test_native_code_that_reads_the_rank_is_not_shared(launcher, env):
    source = """
        #include <stdlib.h>
        int rank = -1;
        __attribute__((constructor)) static void start(void) {
            if (getenv("LOCAL_RANK")) rank = atoi(getenv("LOCAL_RANK"));
        }
    """
    library = launcher.folder / "libranked.so"
    compiler = [need_program("cc"), "-shared", "-fPIC", "-xc", "-o", library, "-"]
    subprocess.run(compiler, input=textwrap.dedent(source), text=True, check=True)
    env.install(
        "native", f"from ctypes import *; X = c_int.in_dll(CDLL('{library}'), 'rank').value"
    )
    agent = env.start("import native; note(pid=os.getpid(), x=native.X); signal.pause()")
    launcher.notes(2)
    assert "native" in env.wait_until_warm(agent)["left_out"]
    assert [note["x"] for note in restart(launcher)] == [0, 1]


def test_each_worker_gets_its_own_rank_in_rank_zero_only(launcher, env):
    """Lightning and torchmetrics read the rank in a statement of this form."""
    sets_rank = """
        import os
        from decorators import rank_zero_only
        IMPORT_PID = os.getpid()
        rank_zero_only.rank = getattr(rank_zero_only, "rank", int(os.getenv("{}", 0)))
    """
    env.install("decorators", "def rank_zero_only(): pass")
    env.install("fabric", sets_rank.format("RANK"))
    env.install("same_function", sets_rank.format("WORLD_SIZE"))
    env.install(
        "metrics", sets_rank.format("RANK").replace("from d", "def rank_zero_only(): ... #")
    )
    env.install("compares", "import fabric; X = fabric.rank_zero_only.rank == 0")
    env.install("copies", "import fabric; X = fabric.rank_zero_only.rank")
    env.install("also_reads", textwrap.dedent(sets_rank.format("RANK")) + "X = os.getenv('RANK')")
    script = """
        os.environ["RANK"] = str(RANK + 10)
        import same_function, metrics, compares, copies, also_reads
        modules = fabric, same_function, metrics
        facts = [m.rank_zero_only.rank for m in modules] + [compares.X, copies.X, also_reads.X]
        note(pid=os.getpid(), facts=facts, shared=[m.IMPORT_PID != os.getpid() for m in modules])
        signal.pause()
    """
    agent = env.start(script, opening="import fabric\n")
    launcher.notes(2)
    assert agent.warm()["left_out"].keys() == {"compares", "copies", "also_reads"}
    warm = restart(launcher)
    expected = [[0, 0, 10, True, 0, "10"], [1, 1, 11, False, 1, "11"]]
    assert [note["facts"] for note in launcher.notes()] == expected * 2
    assert warm[0]["shared"] == [True] * 3


def test_a_patch_within_a_left_out_import_affects_only_what_follows_it(launcher, env):
    uses_host = "import os, host; X, IMPORT_PID = host.function(), os.getpid()"
    env.install("before", uses_host)
    env.install("after", uses_host)
    env.install("patcher", "import os, host; os.getenv('RANK'); host.function = lambda: 'new'")
    env.install("framework", "import before, patcher, after")
    agent = env.start("""
        import host, framework, before, after
        note(pid=os.getpid(), facts=[before.X, after.X, before.IMPORT_PID != os.getpid()])
        signal.pause()
    """)
    launcher.notes(2)
    assert agent.warm()["left_out"].keys() == {"framework", "patcher", "after"}
    assert restart(launcher)[0]["facts"] == ["original", "new", True]
