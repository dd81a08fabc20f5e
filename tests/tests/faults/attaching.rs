//! An agent that stalls between attaching to one interface and to the next.

use nix::sys::signal::Signal;
use testbed::Medium;

use crate::{
    plumbing::{interceptor::Interceptor, syscall::Syscall},
    xdp_lab,
};

/// XDP comes last, and a NIC may take seconds over it.
#[test]
fn a_new_transit_interface_takes_no_client_meanwhile() {
    let (lab, kernel) = (xdp_lab(), Interceptor::new(&[Syscall::ObjPin]));
    let ([backend], stranger) = (lab.add_backends(), lab.add_bare_host("stranger"));
    let config = lab.config(lab.frontend(), &[backend.address], "");
    lab.start(&config.replace("datapath: xdp", "datapath: tc")).process.stop(Signal::SIGTERM);
    let cable = lab.add_cable(1, &stranger, Medium::Ethernet);
    stranger.run(&format!("ip route add {} via {}", lab.address(1), cable.near));

    kernel.hold(|call| call.object.starts_with("apilb_link_") && call.object.ends_with("_xdp"));
    let config = lab.sandbox.write("apilb.yaml", &config);
    let _agent = kernel.around(|| {
        lab.balancer.spawn(&mut lab.balancer.apilb_command(&["run", "--config", &config]))
    });
    kernel.await_held();
    stranger.assert_refused(lab.frontend());
    lab.client.connect(lab.frontend()).assert_echoes(1000);
}
