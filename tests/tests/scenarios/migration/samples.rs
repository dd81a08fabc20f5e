//! Configs in the shapes that are in use. apilb must serve each one's clients as its proxy does.

use super::comparison::{Sample, compare};

const USUAL: Sample = Sample {
    file: "",
    ports: &[6443],
    backend_ports: &[6443],
    dead: &["b1"],
    unready: &[],
    sticky_port: None,
    has_own_backend: false,
    refusal: None,
    says: &[],
    loses_ipv6: None,
};
const QUICK_CHECK: &str = "the quick default check";

macro_rules! samples {
    ($($name:ident: $file:literal { $($field:ident: $value:expr),* $(,)? })*) => {$(
        #[test]
        fn $name() {
            compare(Sample { file: $file, $($field: $value,)* ..USUAL });
        }
    )*};
}

samples! {
    kubeadm: "kubeadm.cfg" { ports: &[8443], says: &[QUICK_CHECK] }
    k3s_with_haproxy: "k3s.cfg" { says: &[QUICK_CHECK] }
    k3s_with_nginx_on_a_wildcard: "k3s.conf" { says: &["does not serve link-local addresses"] }
    rke2: "rke2.conf" { ports: &[6443, 9345], backend_ports: &[6443, 9345] }
    kind: "kind.cfg" { loses_ipv6: Some("only if its backends' names have addresses of that family") }
    kubespray_with_nginx: "kubespray.conf" { says: &["on port 8081 is left out", "profile: worker"] }
    kubespray_with_haproxy: "kubespray.cfg" { says: &["it is no balancer", "slow-start: 1m"] }
    cluster_api: "cluster-api.cfg" { says: &["`stats` on port 8404 is left out"] }
    openshift: "openshift.cfg" {
        ports: &[6443, 22623, 443],
        backend_ports: &[6443, 22623, 443],
        dead: &["b1", "b2"],
        sticky_port: Some(443),
    }

    a_backup: "backup.cfg" { dead: &["b1", "b2"] }
    a_bind_by_name: "bind-by-name.cfg" {
        refusal: Some(("line 2: it listens on the name", ["vip.test", "192.0.2.100"])),
    }
    a_check_with_a_token: "check-with-token.cfg" { unready: &["b2"], says: &["`token-file`"] }
    the_last_check_option: "last-check-option.cfg" { unready: &["b2"] }
    an_ipv6_frontend_with_ipv4_servers: "ipv6-frontend.cfg" {
        loses_ipv6: Some("[2001:db8::1]:6443 has no backend of its address family"),
    }
    both_families_and_an_access_rule: "dual-stack.cfg" { says: &["each client gets only"] }
    localhost_with_a_backup: "localhost.conf" {}
    the_nodes_own_apiserver: "own-apiserver.cfg" {
        ports: &[8443],
        has_own_backend: true,
        dead: &["lb"],
        refusal: Some(("this node's own address", ["127.0.0.1", "192.0.2.1"])),
    }
    options_on_every_server: "tuned.cfg" { says: &["`maxconn`", "`maxqueue`", "slow-start: 20s"] }
    a_proxy_header: "send-proxy.cfg" { says: &["`ingress` on port 443 is left out", "- name:"] }
    two_ports_and_one_backend: "two-ports.cfg" { ports: &[6443, 9345], backend_ports: &[6443, 9345] }
    variables: "variables.cfg" {}
    a_range_with_an_offset: "ranges.cfg" {
        ports: &[8080, 8081],
        backend_ports: &[9080, 9081],
        unready: &["b2"],
    }
}
