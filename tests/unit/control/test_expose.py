"""The ports that `hpk expose` chooses on the user's computer."""

from hpk.commands.expose import local_ports
from hpk.podnet.exposed import Exposure


def test_each_port_of_a_service_gets_a_local_port_of_its_own():
    exposures = [Exposure("default", "web", port) for port in (80, 81, 443, 8080)]
    assert local_ports(exposures[:3]) == [8080, 8081, 8443]
    assert local_ports(exposures) == [8081, 8082, 8443, 8080]
    assert local_ports(exposures, 9000) == [9000, 9001, 9002, 9003]
