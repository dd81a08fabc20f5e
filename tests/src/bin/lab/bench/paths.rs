//! Several paths in one lab.

use testbed::{Host, Lab, Subnet};

use super::{
    balancer::Balancer,
    names::{
        BARE_TC, BARE_TC_DIRECT, BARE_XDP, BARE_XDP_DIRECT, HAPROXY, NFTABLES, NGINX, NO_BALANCER,
        TC, TC_DIRECT, XDP, XDP_DIRECT,
    },
    path::{
        Hook::{Tc, Xdp},
        Path, SERVER,
    },
    rivals,
    steering::{
        Replies::{Detour, Direct},
        Steering,
    },
};
use crate::peers::Peer;

/// The hosts of three identical servers. Each path with direct return has its own, whose agent then
/// slows no other path, and all others lead to the first.
pub(super) const SERVERS: [u8; 3] = [SERVER, SERVER + 1, SERVER + 2];
/// The paths' hosts have the numbers from this one on. Those of the bare programs' clients are apart.
const FIRST_HOST: u8 = 21;
const FIRST_BARE_HOST: u8 = 41;

#[derive(Default)]
pub(super) struct Paths {
    pub all: Vec<Path>,
    balancers: Vec<Balancer>,
    bare: Vec<Steering>,
}

impl Paths {
    /// Sets up the paths with these names, to `ports` on the hosts of [`SERVERS`].
    pub(super) fn start(lab: &Lab, names: &[&str], servers: [&Host; 3], ports: &[u16]) -> Self {
        let (mut this, plain) = (Self::default(), lab.address(SERVER));
        let routes: Vec<_> = ports.iter().map(|&port| (port, plain)).collect();
        let mut bare_numbers = FIRST_BARE_HOST..;
        for (&name, number) in names.iter().zip(FIRST_HOST..) {
            let to = |address| Path::new(name, &lab.client, address);
            let nat = |hook| Balancer::nat(lab, number, hook, plain, ports);
            let direct = |hook, index: usize| {
                let server = (servers[index], lab.address(SERVERS[index]));
                Balancer::direct(lab, number, hook, server, ports)
            };
            let mut keep = |balancer: Balancer| {
                let path = to(balancer.address);
                this.balancers.push(balancer);
                path
            };
            let mut steer = |hook, replies| {
                let number = bare_numbers.next().expect("there are few bare programs");
                let steering = Steering::start(lab, number, hook, replies, servers[0]);
                let path = Path::new(name, &steering.client, plain);
                this.bare.push(steering);
                path
            };
            let proxy = |peer: Peer| to(peer.address.ip());
            this.all.push(match name {
                NO_BALANCER => to(plain),
                XDP => keep(nat(Xdp)),
                TC => keep(nat(Tc)),
                XDP_DIRECT => keep(direct(Xdp, 1)),
                TC_DIRECT => keep(direct(Tc, 2)),
                BARE_XDP => steer(Xdp, Detour),
                BARE_TC => steer(Tc, Detour),
                BARE_XDP_DIRECT => steer(Xdp, Direct),
                BARE_TC_DIRECT => steer(Tc, Direct),
                HAPROXY => proxy(Peer::haproxy(lab, "haproxy", number, &rivals::haproxy(&routes))),
                NGINX => proxy(Peer::nginx(lab, "nginx", number, &rivals::nginx(&routes))),
                NFTABLES => {
                    rivals::nftables(&lab.add_host("nft", Subnet::Near, number), plain);
                    to(lab.address(number))
                }
                _ => unreachable!("a lab has no path named {name}"),
            });
        }
        this
    }

    /// Voids the run unless the packets have taken the ways that the paths are named for.
    pub(super) fn assert_carried(&self, lab: &Lab) {
        for balancer in &self.balancers {
            balancer.assert_carried(lab);
        }
        for steering in &self.bare {
            steering.assert_carried(lab);
        }
    }
}
