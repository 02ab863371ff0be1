"""Connecting to a real Ray."""

import os
from pathlib import Path

from traceio.common import cluster


def hosts_that_answer(address):
    ray = cluster.connect(address)
    ask = ray.remote(lambda: (os.environ["DATASYS_TEST_NODE"], ray.util.get_node_ip_address()))
    answers = [ask.options(**cluster.on_node(node["NodeID"])).remote() for node in cluster.nodes(ray)]
    return [host for _, host in sorted(ray.get(answers))]


def test_both_nodes_answer_in_a_network_of_their_own(ray_cluster):
    assert ray_cluster.call(hosts_that_answer, ray_cluster.address) == ray_cluster.hosts
    if ray_cluster.isolated:
        assert ray_cluster.call(os.readlink, "/proc/self/ns/net") != str(Path("/proc/self/ns/net").readlink())
