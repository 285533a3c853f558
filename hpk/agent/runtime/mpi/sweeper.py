"""Removes, on one node, the scratch folders of ranks that their launcher killed outright."""

import sys

from hpk.agent.runtime.node.scratch import base_on_this_node, sweep


def main() -> None:
    base, label = sys.argv[1:]
    sweep(base_on_this_node(base), label)
