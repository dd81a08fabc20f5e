//! Bare programs that send packets apilb's way, and change only their MAC addresses: what no
//! balancer at that hook can beat.

use std::os::fd::OwnedFd;

use nix::net::if_::if_nametoindex;
use testbed::{Host, Lab, Program, Subnet};

use super::path::{Hook, SERVER, packet_counts};

/// The client's host has the number of the program's host plus this.
const CLIENT_OFFSET: u8 = 10;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Replies {
    /// Through the program, as with NAT.
    Detour,
    /// Straight to the client.
    Direct,
}

/// A program on a host of its own, and a client whose neighbour entry for the server leads there.
pub(super) struct Steering {
    pub client: Host,
    /// The switch's port for the program's host.
    port: String,
    replies: Replies,
    _link: Option<OwnedFd>,
}

impl Steering {
    pub(super) fn start(lab: &Lab, number: u8, hook: Hook, replies: Replies, to: &Host) -> Self {
        let host = lab.add_host(&hook.host_name(number), Subnet::Near, number);
        let client = lab.add_host(&format!("client{number}"), Subnet::Near, number + CLIENT_OFFSET);
        let steer = |from: &Host, to| {
            let to = lab.address(to);
            from.run(&format!(
                "ip neighbour replace {to} lladdr 02:00:00:00:00:{number:02x} dev eth0"
            ));
        };
        steer(&client, SERVER);
        if replies == Replies::Detour {
            steer(to, number + CLIENT_OFFSET);
        }
        let link = match hook {
            Hook::Xdp => Some(host.inside(|| {
                Program::reflector(number).attach(if_nametoindex("eth0").expect("it has no eth0"))
            })),
            Hook::Tc => {
                let pin = lab.sandbox.path("bpf").join(&host.name);
                Program::tc_reflector(number).pin(&pin);
                host.run("tc qdisc add dev eth0 clsact");
                host.run(&format!(
                    "tc filter add dev eth0 ingress bpf da pinned {}",
                    pin.display()
                ));
                None
            }
        };
        Self { client, port: format!("{}-eth0", host.name), replies, _link: link }
    }

    /// Voids the run unless the program's host has got the client's packets, and the replies if it should.
    pub(super) fn assert_carried(&self, lab: &Lab) {
        let [received, sent] = packet_counts(&self.client, "eth0");
        let [_, steered] = packet_counts(lab.switch(), &self.port);
        let expected = sent + if self.replies == Replies::Detour { received } else { 0.0 };
        // The slack is for the link's broadcasts.
        assert!(
            (steered - expected).abs() <= 0.02 * expected + 1000.0,
            "{} got {steered} packets, while its client sent {sent} and received {received}",
            self.port
        );
    }
}
