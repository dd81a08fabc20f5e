//! kubectl, etcd and three real apiservers.

use nix::sys::signal::Signal;
use testbed::{Carrier, Cluster, wait_until};

use crate::any_lab;

#[test]
fn kubectl_works_through_xdp_on_an_apiservers_own_address_and_port() {
    let lab = any_lab();
    lab.expect_carrier(Carrier::XdpAndTc("one apiserver is local"));
    let mut cluster = Cluster::start(&lab);
    let frontend = lab.frontend();
    assert_eq!(cluster.addresses()[0], frontend);
    // A busy machine must not make an apiserver miss its turn.
    let health = cluster.health().replace('}', ", timeout: 20s}");
    let agent = lab.start(&lab.config(frontend, &cluster.addresses(), &health));
    agent.await_all_up();
    assert!(agent.backends().iter().all(|backend| backend["reason"] == "/readyz answers 200"));

    let names: Vec<_> = (0..9).map(|number| format!("item-{number}")).collect();
    for name in &names {
        cluster.kubectl(frontend, &format!("create configmap {name}"));
    }
    let list = cluster.kubectl(frontend, "get configmaps -o name");
    assert!(names.iter().all(|name| list.contains(name)), "{list}");
    assert!(
        cluster.kubectl(frontend, "auth whoami").contains("system:masters"),
        "the client certificate got through"
    );
    let totals = agent.each_backend("connections_total");
    assert!(totals.iter().all(|&total| total >= 2), "{totals:?}");
    assert!(cluster.kubectl(frontend, "get --raw /openapi/v2").len() > 1_000_000);
    let manifest = format!("{}/kubernetes/apilb.yaml", testbed::DEPLOY);
    let mut dry_run =
        cluster.kubectl_command(frontend, "create --dry-run=server --validate=strict --filename");
    cluster.kubectl(frontend, "create serviceaccount default --namespace kube-system");
    assert!(
        lab.client.output(dry_run.arg(manifest)).expect_success().contains("pod/apilb created")
    );

    // One watch on each apiserver.
    agent.await_connections(0);
    let mut watches = Vec::new();
    for _ in 0..3 {
        let watch = lab
            .client
            .spawn(&mut cluster.kubectl_command(frontend, "get configmaps --watch -o name"));
        wait_until("the watch has listed", || watch.log().contains("item-8"));
        watches.push(watch);
    }
    assert_eq!(agent.each_backend("connections"), [1, 1, 1]);
    cluster.kubectl(frontend, "create configmap watched");
    wait_until("all watches saw it", || {
        watches.iter().all(|watch| watch.log().contains("watched"))
    });

    cluster.apiservers[0].1.stop(Signal::SIGKILL);
    agent.await_state(frontend, "down");
    cluster.kubectl(frontend, "create configmap survivor");
    wait_until("two watches saw it", || {
        watches.iter().filter(|watch| watch.log().contains("survivor")).count() == 2
    });
    lab.assert_hook_carried(&agent);

    agent.reload(&lab.config(frontend, &cluster.addresses()[1..], "")).expect_success();
    wait_until("anonymous probes take a 401 for alive", || {
        agent.backends().iter().all(|backend| {
            backend["state"] == "up" && backend["reason"].to_string().contains("401")
        })
    });
}
