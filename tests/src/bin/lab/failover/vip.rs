//! The node that has the VIP loses its power: apilb beside `HAProxy`, each with keepalived.

use std::{
    fs,
    io::{Read as _, Write as _},
    net::SocketAddr,
    sync::OnceLock,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use testbed::{DEPLOY, Family, Host, Lab, Process, Stream, Subnet, Wire, wait_until};

use crate::{
    bench::{median, number},
    peers::Peer,
};

pub(super) const NAME: &str = "vip";
const ROUNDS: usize = 5;
/// A connection is opened this often, up to the power cut.
const PACE: Duration = Duration::from_millis(20);
const CONNECTIONS: usize = 60;
/// The age from which a connection has to survive.
const OLD: Duration = Duration::from_millis(100);
/// A busy connection's pause between two echoes.
const THINK: Duration = Duration::from_millis(10);
const LIMIT: Duration = Duration::from_secs(8);

/// What became of one connection.
struct Fate {
    is_old: bool,
    survived: bool,
    /// From the power cut until a busy one's next echo, or its reset.
    stall: Option<Duration>,
}

pub(super) fn run() {
    println!(
        "\n| VIP move | Connections older than {OLD:?} that survive | Younger ones | Median stall | Longest |\n|---|--:|--:|--:|--:|"
    );
    for (name, is_apilb) in [("apilb with keepalived", true), ("HAProxy with keepalived", false)] {
        let fates: Vec<_> = (0..ROUNDS).flat_map(|_| round(is_apilb)).collect();
        let share = |old| {
            let alike = fates.iter().filter(|fate| fate.is_old == old);
            (alike.clone().filter(|fate| fate.survived).count(), alike.count())
        };
        let stalls = || fates.iter().filter_map(|fate| Some(fate.stall?.as_secs_f64()));
        let ((old, of_old), (young, of_young), stall) =
            (share(true), share(false), median(stalls()));
        println!(
            "| {name} | {old} of {of_old} | {young} of {of_young} | {} s | {} s |",
            number(stall),
            number(stalls().fold(0.0, f64::max))
        );
        if is_apilb {
            let verdict = if old == of_old && stall <= 1.0 { "met" } else { "MISSED" };
            println!("| apilb's target: {verdict} | all | | at most 1 s | |");
        }
    }
}

/// A balancer on the host with this number, and its keepalived.
fn start_node(lab: &Lab, number: u8, is_apilb: bool, backend: SocketAddr) -> (Host, [Process; 2]) {
    let (name, vip) = (format!("lb{number}"), SocketAddr::new(lab.address(100), 6443));
    let mut config = fs::read_to_string(format!("{DEPLOY}/keepalived/keepalived.conf"))
        .expect("no keepalived.conf");
    let (host, balancer) = if is_apilb {
        let host = lab.add_host(&name, Subnet::Near, number);
        lab.sandbox.write("peer.key", "a key for the testbed alone");
        let services = lab.config(vip, &[backend], "nat-source: frontend");
        let settings =
            format!("peers: [192.0.2.2, 192.0.2.3]\npeer-key-file: peer.key\n{services}");
        let agent = host.spawn(&mut host.apilb_command(&[
            "run",
            "--config",
            &lab.sandbox.write(&format!("{name}.yaml"), &settings),
        ]));
        (host, agent)
    } else {
        config = config.replace("apilb ready", "true");
        let listen = format!(
            "listen api\n bind :6443\n timeout connect 5s\n timeout client 1h\n timeout server 1h\n server one {backend}\n"
        );
        let Peer { host, process, .. } = Peer::haproxy(lab, &name, number, &listen);
        (host, process)
    };
    let keepalived =
        host.keepalived(&lab.sandbox.write(&format!("{name}-keepalived.conf"), &config));
    wait_until("keepalived has started", || keepalived.log().contains("Entering BACKUP STATE"));
    (host, [balancer, keepalived])
}

fn round(is_apilb: bool) -> Vec<Fate> {
    let lab = Lab::new(Wire::Xdp, Family::V4);
    let ([backend], vip) = (lab.add_backends(), SocketAddr::new(lab.address(100), 6443));
    let (first, mut processes) = start_node(&lab, 2, is_apilb, backend.address);
    wait_until("the first node has the VIP", || first.has_address(vip.ip()));
    let _second = start_node(&lab, 3, is_apilb, backend.address);

    let cut = OnceLock::new();
    thread::scope(|scope| {
        let open = |index: usize| {
            sleep(PACE);
            let (stream, opened, cut) = (lab.client.connect(vip), Instant::now(), &cut);
            scope.spawn(move || follow(&stream, opened, cut, index.is_multiple_of(2)))
        };
        let clients: Vec<_> = (0..CONNECTIONS).map(open).collect();
        let began = Instant::now();
        lab.silence(&first);
        // Times count from the earliest moment at which the link may have gone.
        cut.get_or_init(|| began);
        lab.power_off(&first, &mut processes.each_mut());
        clients.into_iter().map(|client| client.join().expect("a client panicked")).collect()
    })
}

/// An idle connection speaks only once the VIP has long moved.
fn follow(stream: &Stream, opened: Instant, cut: &OnceLock<Instant>, is_busy: bool) -> Fate {
    stream.socket.set_read_timeout(Some(LIMIT)).expect("cannot set a timeout");
    loop {
        if !is_busy {
            cut.wait();
            sleep(Duration::from_secs(2));
        }
        let is_after = cut.get().is_some();
        let survived = (&stream.socket)
            .write_all(b"x")
            .and_then(|()| (&stream.socket).read_exact(&mut [0]))
            .is_ok();
        if is_after || !survived || opened.elapsed() > 2 * LIMIT {
            let began = cut.wait();
            return Fate {
                is_old: began.saturating_duration_since(opened) > OLD,
                survived,
                stall: is_busy.then(|| began.elapsed()),
            };
        }
        sleep(THINK);
    }
}
