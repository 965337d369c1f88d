import asyncio
from types import SimpleNamespace

from elasticd.agent import incident_hook
from elasticd.agent.core.actions import LogEvent


def test_the_hook_runs_for_each_of_many_incidents(tmp_path, monkeypatch):
    async def run_command(ipc_server, command, env, routes, timeout_s):
        hooked.append((env["ELASTICD_NODE"], env["ELASTICD_MACHINE"]))

    async def lose(nodes):
        logs = SimpleNamespace(root=tmp_path, helper_routes=lambda name: [])
        spec = SimpleNamespace(on_incident="true", env={})
        runner = incident_hook.IncidentHook(
            SimpleNamespace(spec=spec, logs=logs, ipc_server=None), None, None
        )
        for node in nodes:
            machine = {"machine": "gpu17"} if node == "n0" else {}
            details = {"cause": "node_lost", "node": node, **machine}
            runner.on_log_event(LogEvent(0, "incident", 1, details), is_leader=True)
        await runner.finish()

    hooked, nodes = [], [f"n{number}" for number in range(100)]
    monkeypatch.setattr(incident_hook, "run_command", run_command)
    asyncio.run(lose(nodes))
    assert hooked == list(zip(nodes, ["gpu17", *nodes[1:]], strict=True))
