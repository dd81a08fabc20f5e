status:
  description: Show this unit's services, backends and datapath.
  params:
    json: {type: boolean, default: false, description: Print JSON.}
    peers: {type: boolean, default: false, description: Show every unit.}
  additionalProperties: false
doctor:
  description: Examine this machine and the backends, and say how to fix what is wrong.
  params:
    json: {type: boolean, default: false, description: Print JSON.}
  additionalProperties: false
drain:
  description: Stop giving a backend new connections.
  params:
    backend: {type: string, description: "Its ADDRESS:PORT, as the status action shows it."}
    peers: {type: boolean, default: false, description: Do it on every unit.}
    timeout: {type: string, description: "Reset the connections that are left after this time, such as 5m."}
    wait: {type: boolean, default: false, description: End only when it has no connection. The machine runs no hook until then.}
  required: [backend]
  additionalProperties: false
undrain:
  description: Give a drained backend new connections again.
  params:
    backend: {type: string, description: "Its ADDRESS:PORT, as the status action shows it."}
    peers: {type: boolean, default: false, description: Do it on every unit.}
  required: [backend]
  additionalProperties: false
rebalance:
  description: Reset the fewest connections that even the backends out.
  params:
    service: {type: string, description: The service to even out. The default is all.}
    over: {type: string, default: 30s, description: The time that the resets are spread over.}
    dry-run: {type: boolean, default: false, description: Only say what would be reset.}
  additionalProperties: false
release-address:
  description: |
    Stop serving and floating an earlier answer, once no kubeconfig names it.
    Run it on the leader for a VIP, and on its own unit for a unit's address.
  params:
    address: {type: string, description: The address or DNS name.}
  required: [address]
  additionalProperties: false
forget-relation:
  description: |
    Stop serving a relation that was removed by force, and that Juju still lists.
    Run it on every unit.
  params:
    id: {type: integer, description: "The relation's number, as the unit's status shows it."}
  required: [id]
  additionalProperties: false
