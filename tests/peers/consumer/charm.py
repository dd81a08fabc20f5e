"""Asks for what kubernetes-control-plane asks for, through the real library.

Its status is the internal and the external answer: an address, an error, or `waiting`.
"""

import ops
from loadbalancer_interface import LBProvider


class ControlPlane(ops.CharmBase):
    def __init__(self, framework):
        super().__init__(framework)
        self.internal = LBProvider(self, "loadbalancer-internal")
        self.external = LBProvider(self, "loadbalancer-external")
        framework.observe(self.on.update_status, self.reconcile)

    def reconcile(self, _):
        # Fails the hook if another unit of the machine has the port.
        self.unit.open_port("tcp", 6443)
        internal = ask(self.internal, "api-server-internal", 6443, public=False)
        external = ask(self.external, "api-server-external", 443, public=True)
        self.unit.status = ops.ActiveStatus(f"{internal} {external}")


def ask(provider, name, port, public):
    if not provider.is_available:
        return "waiting"
    request = provider.get_request(name)
    request.protocol = request.protocols.tcp
    request.port_mapping = {port: 6443}
    request.public = public
    if not request.health_checks:
        request.add_health_check(protocol=request.protocols.http, port=6443, path="/livez")
    provider.send_request(request)
    response = provider.get_response(name)
    if not response or response.received_hash != request.sent_hash:
        return "waiting"
    return response.error.name if response.error else response.address


if __name__ == "__main__":
    ops.main(ControlPlane)
