//! What `apilb doctor` says of a running proxy's clients.

use std::net::SocketAddr;

use testbed::{Family, Medium, Subnet};

use super::{findings, start_proxy};

#[test]
fn it_lists_each_client_that_would_be_lost_and_no_other() {
    let lab = crate::default_lab();
    let [backend] = lab.add_backends();
    let (vip, remote) = (SocketAddr::new(lab.add_vip(), 6443), lab.add_bare_host("remote"));
    let tunnel = lab.add_cable(1, &remote, Medium::Tunnel);
    remote.run(&format!("ip route add {} dev {}", vip.ip(), tunnel.name));
    let stranger = lab.add_host("stranger", Subnet::Near, 200);
    let cfg = format!(
        "listen api\n bind :::6443 v4v6\n server one {}\nlisten stats\n bind :8404\n mode http\n stats enable\n",
        backend.address
    );
    let _proxy = start_proxy(&lab, &lab.sandbox.write("haproxy.cfg", &cfg), 8404);
    let own_v6 = SocketAddr::new(Subnet::Near.address(Family::V6, 1), 6443);
    let examine = |settings: &str, service: &str, level| {
        let config = format!(
            "{settings}\nservices: [{{name: api, backends: ['{}'], {service}}}]",
            backend.address
        );
        findings(&lab, &["--config", &lab.sandbox.write("a.yaml", &config)], "clients", level)
    };
    let narrow = format!("frontends: ['{vip}', '{own_v6}'], allow: [192.0.2.0/25, 203.0.113.0/24]");

    let _served = [lab.client.connect(vip), lab.balancer.connect(vip)];
    assert!(examine("", &narrow, "ok")[0].contains("connected to haproxy (2 now)"));
    assert!(examine("", &narrow, "note")[0].contains("also listens on 0.0.0.0:8404,"));
    assert!(
        examine("local-clients: false", &narrow, "warning")[0].contains("`local-clients` is off")
    );

    let _lost = [
        lab.client.connect(lab.frontend()),
        lab.balancer.connect(lab.loopback(6443)),
        stranger.connect(vip),
        remote.connect(vip),
    ];
    let over_ipv6 = lab.client.connect(own_v6);
    let warnings = examine("", &narrow, "warning");
    let expected = [
        ("192.0.2.10", "192.0.2.1:6443 is no frontend"),
        ("127.0.0.1", "127.0.0.1:6443 is no frontend"),
        ("192.0.2.200", "the `allow` of 192.0.2.100:6443"),
        (&tunnel.far.to_string(), "apilb takes no clients on link1"),
        ("2001:db8::a", "[2001:db8::1]:6443 has no usable backend"),
    ];
    for (client, cause) in expected {
        let start = format!("haproxy serves {client}, whom apilb does not: {cause}");
        assert!(warnings.iter().any(|it| it.starts_with(&start)), "{start} in {warnings:#?}");
    }
    assert_eq!(warnings.len(), expected.len(), "{warnings:#?}");

    over_ipv6.close();
    let wide = examine("interfaces: ['*']", "frontends: [':6443', '127.0.0.1:6443']", "warning");
    assert_eq!(wide, [""; 0]);
}
