"""What the tests of imported tables share."""

NODES = [f"n{number:02}" for number in range(16)]


def troubled(verdict):
    return {node: one["state"] for node, one in verdict["nodes"].items() if one["state"] != "accept"}
