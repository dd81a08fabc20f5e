//! kube-proxy in IPVS mode, with the VIP as the external address of one of its Services.

use std::net::SocketAddr;

use serde_json::json;
use testbed::{Family, Lab, MIB, Subnet, Wire, wait_until};

#[test]
fn the_vip_and_the_services_beside_it_both_work() {
    let lab = Lab::new(Wire::TcOffloaded, Family::V4);
    let (node, [backend], vip) = (&lab.balancer, lab.add_backends(), lab.add_vip());
    let cluster_ip = Subnet::Far.address(lab.family, 1);
    let services = [SocketAddr::new(cluster_ip, 443), SocketAddr::new(vip, 80)];
    let pod = lab.add_pod(2, false);
    node.run("ip link add kube-ipvs0 type dummy");
    for service in services {
        node.run(&format!("ip address add {} dev kube-ipvs0", service.ip()));
        node.run(&format!("ipvsadm --add-service --tcp-service {service} --scheduler rr"));
        let real = backend.address;
        node.run(&format!(
            "ipvsadm --add-server --tcp-service {service} --real-server {real} --masquerading"
        ));
    }
    node.sysctl("ipv4/vs/conntrack", "1");
    node.add_rules(
        "table ip kube { chain c { type nat hook postrouting priority 100; meta l4proto tcp ct original proto-dst { 80, 443 } masquerade fully-random; }; }",
    );

    let service = format!("{{name: api, frontends: [':443'], backends: ['{}']}}", backend.address);
    let agent = lab.start(&format!("interfaces: ['*']\n{}", lab.config_of(&service)));
    agent.await_all_up();
    wait_until("the pod is served", || agent.status()["local_interfaces"] == json!(["lo", "pod2"]));
    let frontend = SocketAddr::new(vip, 443);
    let ways = [
        (&pod, services[0]),
        (&lab.client, services[1]),
        (&pod, frontend),
        (&lab.client, frontend),
    ];
    for (client, to) in ways {
        client.connect(to).assert_echoes(MIB / 8);
    }
    assert_eq!(agent.each_backend("connections_total"), [2]);
}
