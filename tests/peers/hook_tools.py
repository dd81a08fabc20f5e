"""Stands in for Juju's hook tools and for systemctl: `hook_tools.py TOOL ARGUMENT...`.

The model is the JSON file that STAND_IN_MODEL names. As in Juju, only a leader may touch its
application's databag, and no two units of a machine may open one port.
"""

import json
import os
import sys
from pathlib import Path

PATH = Path(os.environ["STAND_IN_MODEL"])
MODEL = json.loads(PATH.read_text())
UNIT = os.environ["JUJU_UNIT_NAME"]
APP = UNIT.split("/")[0]
ME = MODEL["units"][UNIT]
IS_LEADER = MODEL["applications"][APP]["leader"] == UNIT


def fail(message):
    sys.exit(f"ERROR {message}")


def take_flag(arguments, flag):
    present = flag in arguments
    if present:
        arguments.remove(flag)
    return present


def take_relation(arguments):
    at = arguments.index("-r")
    number = arguments[at + 1].split(":")[-1]
    del arguments[at : at + 2]
    relation = MODEL["relations"].get(number)
    if relation is None or relation.get("vanished") or APP not in relation["endpoints"]:
        fail(f'invalid value "{number}" for option -r: relation not found')
    if relation.get("forced_out"):
        fail("permission denied")
    return relation


def remote_application(relation):
    return next((name for name in relation["endpoints"] if name != APP), APP)


def relation_ids(arguments):
    relations = MODEL["relations"].items()
    return [f"{arguments[0]}:{n}" for n, r in relations if r["endpoints"].get(APP) == arguments[0]]


def relation_list(arguments):
    relation = take_relation(arguments)
    remote = remote_application(relation)
    if take_flag(arguments, "--app"):
        return remote
    return [unit for unit in relation["data"] if unit.startswith(f"{remote}/") and unit != UNIT]


def relation_get(arguments):
    relation = take_relation(arguments)
    of_application = take_flag(arguments, "--app")
    owner = arguments[1]
    if of_application == ("/" in owner):
        fail(f"{owner} is not what --app says")
    if owner == APP and remote_application(relation) != APP and not IS_LEADER:
        fail("permission denied")
    return relation["data"].get(owner, {})


def relation_set(arguments):
    import yaml

    relation = take_relation(arguments)
    owner = APP if take_flag(arguments, "--app") else UNIT
    if owner == APP and not IS_LEADER:
        fail("cannot write relation settings: permission denied")
    changes = yaml.safe_load(sys.stdin)
    if arguments != ["--file", "-"] or not all(isinstance(v, str) for v in changes.values()):
        fail("expected a map of strings on standard input")
    merged = relation["data"].get(owner, {}) | changes
    relation["data"][owner] = {key: value for key, value in merged.items() if value}


def network_get(_):
    addresses = [{"hostname": "", "value": ME["address"], "cidr": ""}]
    return {
        "bind-addresses": [{"addresses": addresses}, {"addresses": None}],
        "ingress-addresses": [ME["address"]],
    }


def status_set(arguments):
    if take_flag(arguments, "--application=true"):
        if not IS_LEADER:
            fail("this unit is not the leader")
        return
    state, *message = (word for word in arguments if not word.startswith("--"))
    ME["status"] = f"{state}: {' '.join(message)}"


def check_port(port):
    for name, unit in MODEL["units"].items():
        if name != UNIT and unit["machine"] == ME["machine"] and port in unit["ports"]:
            fail(f'cannot open or close {port}: port range conflicts with {port} (unit "{name}")')


def open_port(arguments):
    check_port(arguments[0])
    ME["ports"] = sorted({*ME["ports"], arguments[0]})


def close_port(arguments):
    check_port(arguments[0])
    ME["ports"] = [port for port in ME["ports"] if port != arguments[0]]


TOOLS = {
    "close-port": close_port,
    "config-get": lambda _: MODEL["applications"][APP]["config"],
    "is-leader": lambda _: IS_LEADER,
    "juju-log": lambda arguments: print(*arguments, file=sys.stderr),
    "network-get": network_get,
    "open-port": open_port,
    "opened-ports": lambda _: ME["ports"],
    "relation-get": relation_get,
    "relation-ids": relation_ids,
    "relation-list": relation_list,
    "relation-set": relation_set,
    "status-set": status_set,
    "systemctl": lambda arguments: ME["systemctl"].append(" ".join(arguments)),
    "unit-get": lambda _: ME["address"],
}


def main(tool, *arguments):
    if MODEL.get("broken_tool") == tool:
        fail("connection is shut down")
    arguments = list(arguments)
    as_json = take_flag(arguments, "--format=json")
    answer = TOOLS[tool](arguments)
    if as_json:
        print(json.dumps(answer))
    PATH.write_text(json.dumps(MODEL))


if __name__ == "__main__":
    main(*sys.argv[1:])
