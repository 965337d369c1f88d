import ast
import sys

from tests.harness import ROOT, run


def test_the_runtime_needs_only_the_standard_library_of_python_3_9():
    paths = list((ROOT / "agent" / "runtime").rglob("*.py"))
    assert paths
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 9))):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom) and not node.level:
                names = [node.module]
            assert {name.partition(".")[0] for name in names} <= sys.stdlib_module_names, path


def test_numpy_is_loaded_only_for_snapshots_and_before_a_rank_can_take_one():
    script = """if True:
        import asyncio, sys, elasticd.cli, elasticd.daemon.service
        from elasticd.agent.snapshots.buffer_pool import Buffer, BufferPool
        print("numpy" in sys.modules)
        asyncio.run(BufferPool(None, None, int).allocate(Buffer(0, 4096)))
        print("numpy" in sys.modules)
    """
    assert run(sys.executable, "-c", script).stdout == "False\nTrue\n"


def test_neither_elasticctl_nor_the_daemon_loads_torch():
    modules = "elasticd.ctl, elasticd.ctl.views.status_table, elasticd.cli, elasticd.daemon.service"
    result = run(sys.executable, "-c", f"import sys, {modules}; print('torch' in sys.modules)")
    assert result.stdout == "False\n"
