//! Kubeconfigs and certificates as clusters have them.

use std::{
    fs,
    io::{self, BufRead as _, BufReader, Write as _},
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    process::Command,
    thread,
};

use serde_json::json;
use testbed::{Agent, Carrier, Cluster, Host, Lab, Output, Subnet, TIMEOUT, stretched, wait_until};

use crate::default_lab;

const SERVER: &str = "server: 'https://192.0.2.11:6443'";
const CLUSTER: &str = "server: 'https://192.0.2.11:6443', certificate-authority: ca.crt";
const USER: &str = "client-certificate: admin.crt, client-key: admin.key";
const PROXY: &str = "192.0.2.10:3128";

/// Client certificates of other kinds than the lab's, and files that join several things.
const MORE_FILES: &str = "
    sign() { openssl req -new -config /dev/null -key $1.key -subj /O=system:masters/CN=$1 |
        openssl x509 -req -CA ca.crt -CAkey ca.key -days 2 -out $1.crt; }
    openssl genrsa -traditional -out rsa.key 2048
    openssl genpkey -algorithm ed25519 -out ed25519.key
    for curve in secp384r1 secp521r1; do openssl ecparam -name $curve -genkey -out $curve.key; done
    for name in rsa ed25519 secp384r1 secp521r1; do sign $name; done
    cat admin.crt admin.key > both.pem
    cat rsa.crt ca.crt > bundle.crt
    echo secret > token
    echo 'secret,admin,1,system:masters' > tokens.csv
    for name in ca.crt admin.crt admin.key; do base64 -w0 $name > $name.base64; done";

/// Has an unused context that lacks a user, and an unused user that lacks everything.
fn kubeconfig(cluster: &str, user: &str) -> String {
    format!(
        "apiVersion: v1\nkind: Config\ncurrent-context: a
clusters: [{{name: a, cluster: {{{cluster}}}}}, {{name: b, cluster: {{}}}}]
users: [{{name: b}}, {{name: a, user: {{{user}}}}}]
contexts: [{{name: b, context: {{cluster: a}}}}, {{name: a, context: {{cluster: a, user: a}}}}]\n"
    )
}

fn make_files(lab: &Lab) -> String {
    Output::of(Command::new("sh").args(["-ec", MORE_FILES]).current_dir(lab.pki()))
        .expect_success();
    lab.pki()
}

/// An HTTP proxy that takes every CONNECT to the first apiserver, until it is dropped.
struct Proxy(TcpListener);

impl Proxy {
    fn start(host: &Host) -> Self {
        let serve = |listener: TcpListener| {
            for mut client in listener.incoming().map_while(Result::ok) {
                BufReader::new(&client).lines().map_while(Result::ok).find(String::is_empty);
                client.write_all(b"HTTP/1.1 200 OK\r\n\r\n")?;
                let server = TcpStream::connect("192.0.2.11:6443")?;
                for (mut from, mut to) in
                    [(client.try_clone()?, server.try_clone()?), (server, client)]
                {
                    thread::spawn(move || io::copy(&mut from, &mut to));
                }
            }
            io::Result::Ok(())
        };
        host.inside(|| {
            let listener = TcpListener::bind(PROXY).unwrap();
            let this = Self(listener.try_clone().unwrap());
            thread::spawn(move || serve(listener));
            this
        })
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        let _ = socket2::SockRef::from(&self.0).shutdown(Shutdown::Both);
    }
}

#[test]
fn whatever_serves_kubectl_serves_for_probes_and_for_slices() {
    let lab = crate::heavy_lab();
    lab.expect_carrier(Carrier::Nothing("nobody connects"));
    let pki = make_files(&lab);
    let _cluster = Cluster::start_apart(
        &lab,
        &format!("--anonymous-auth=false --token-auth-file={pki}/tokens.csv"),
    );
    let _proxy = Proxy::start(&lab.client);
    let data = |name| fs::read_to_string(format!("{pki}/{name}.base64")).unwrap();
    let clusters = [
        CLUSTER.to_owned(),
        format!(
            "{SERVER}, certificate-authority-data: {}, certificate-authority: ''",
            data("ca.crt")
        ),
        format!(
            "{SERVER}, certificate-authority: bundle.crt, extensions: [{{name: a, extension: {{b: c}}}}]"
        ),
        format!("{SERVER}, certificate-authority: apiserver.crt"),
        format!("{SERVER}, insecure-skip-tls-verify: true"),
        // The CA is among the system's.
        SERVER.to_owned(),
        format!("{CLUSTER}, tls-server-name: kubernetes"),
        CLUSTER.replace("6443", "6443/"),
        format!("{}, proxy-url: 'http://{PROXY}'", CLUSTER.replace("192.0.2.11", "kubernetes")),
    ];
    let mut users = vec![
        format!("client-certificate-data: {}, client-key-data: {}", data("admin.crt"), data("admin.key")),
        "client-certificate: both.pem, client-key: both.pem".to_owned(),
        format!("{USER}, token: '', exec: null, auth-provider: null"),
        "token: secret".to_owned(),
        "tokenFile: token".to_owned(),
        "token: secret, exec: {apiVersion: client.authentication.k8s.io/v1, command: 'false', interactiveMode: Never}".to_owned(),
        "token: secret, as: somebody, as-groups: ['system:masters']".to_owned(),
    ];
    // Without extensions, OpenSSL 3.0 writes these as X.509 v1.
    users.extend(["rsa", "ed25519", "secp384r1"].map(|name| USER.replace("admin", name)));
    let shapes = clusters
        .iter()
        .map(|it| kubeconfig(it, USER))
        .chain(users.iter().map(|it| kubeconfig(CLUSTER, it)));

    let with_system_ca = |mut command: Command| {
        command
            .env("SSL_CERT_FILE", format!("{pki}/ca.crt"))
            .env_remove("HTTPS_PROXY")
            .env_remove("https_proxy");
        command
    };
    let service = |(text, number): (String, u16)| {
        let file = lab.sandbox.write(&format!("pki/{number}.conf"), &text);
        let mut kubectl = with_system_ca(Command::new("kubectl"));
        kubectl.args(["--kubeconfig", &file, "--cache-dir", &pki, "get", "--raw", "/readyz"]);
        kubectl.arg(format!("--request-timeout={}s", stretched(TIMEOUT).as_secs()));
        assert_eq!(lab.balancer.output(&mut kubectl).expect_success(), "ok", "{text}");
        json!({
            "name": number.to_string(), "frontends": [lab.node(number)], "backends": [],
            "endpoint-slices": {"kubeconfig": file}, "health": {"kubeconfig": file, "interval": "2s", "timeout": "2s"},
        })
    };
    let services: Vec<_> = shapes.zip(1000..).map(service).collect();
    let config = lab.sandbox.write("apilb.yaml", &json!({"services": services}).to_string());
    let mut run = with_system_ca(lab.balancer.apilb_command(&["run", "--config", &config]));
    let agent = Agent::start_by(&lab.balancer, &mut run);
    wait_until("every service has found three apiservers, and is told their readiness", || {
        let backends = agent.backends();
        backends.iter().filter(|it| it["reason"] == "/readyz answers 200").count()
            == 3 * services.len()
    });
}

/// Reloads with this check of one backend, and waits until its state and reason are so.
#[track_caller]
fn assert_probed(
    lab: &Lab,
    agent: &Agent,
    backend: SocketAddr,
    health: &str,
    state: &str,
    reason: &str,
) {
    agent
        .reload(&lab.config(lab.frontend(), &[backend], &format!("health: {{{health}}}")))
        .expect_success();
    wait_until(&format!("with {health} it is {state}: {reason}"), || {
        let found = &agent.backends()[0];
        found["state"] == state && found["reason"].as_str().unwrap().contains(reason)
    });
}

#[test]
fn a_certificate_that_lacks_its_nodes_address_is_verified_by_name() {
    let lab = default_lab();
    lab.expect_carrier(Carrier::Nothing("nobody connects"));
    let ([named], host) = (lab.add_backends(), lab.add_host("b4", Subnet::Near, 14));
    let (unnamed, agent) =
        (lab.serve(&host, SocketAddr::new(lab.address(14), 6443)), lab.start("services: []"));
    let stranger = CLUSTER.replace(".11", ".99");
    for (name, cluster) in [
        ("plain", CLUSTER),
        ("stranger", &stranger),
        ("renamed", &format!("{stranger}, tls-server-name: kubernetes")),
    ] {
        lab.sandbox.write(&format!("pki/{name}"), &kubeconfig(cluster, USER));
    }
    for (backend, health, wrong_name) in [
        (&unnamed, "ca: pki/ca.crt", Some("192.0.2.14")),
        (&unnamed, "ca: pki/ca.crt, server-name: kubernetes", None),
        (&unnamed, "kubeconfig: pki/stranger", Some("192.0.2.99")),
        (&unnamed, "kubeconfig: pki/plain", None),
        (&named, "kubeconfig: pki/plain, server-name: other.test", Some("other.test")),
        (&unnamed, "kubeconfig: pki/renamed", None),
        // As with a kubeconfig whose server is another node's own address.
        (&named, "kubeconfig: pki/stranger", None),
    ] {
        let (state, reason) = wrong_name.map_or(("up", "answers 200"), |name| ("hung", name));
        assert_probed(&lab, &agent, backend.address, health, state, reason);
    }
    make_files(&lab);
    assert_probed(&lab, &agent, named.address, "ca: pki/rsa.crt", "hung", "UnknownIssuer");
    for (pair, cause) in [
        ("secp521r1.crt, key: pki/secp521r1.key", "P-521"),
        ("rsa.crt, key: pki/admin.key", "not the certificate's"),
    ] {
        agent
            .reload(&lab.config(lab.frontend(), &[], &format!("health: {{cert: pki/{pair}}}")))
            .expect_error(cause);
    }
}

#[test]
fn the_first_node_serves_before_its_kubeconfig_exists_and_then_picks_it_up() {
    for profile in ["standard", "worker"] {
        let lab = default_lab();
        let [backend] = lab.add_backends();
        // To a stranger that means alive, and to a probe with credentials it means trouble.
        backend.answer_probes_with(401);
        let config = lab.config(
            lab.frontend(),
            &[backend.address],
            "health: {kubeconfig: admin.conf, interval: 500ms}",
        );
        let agent = lab.start(&format!("{config}profile: {profile}"));
        agent.await_all_up();
        lab.client.connect(lab.frontend()).assert_echoes(1000);
        lab.balancer.apilb(&["ready"]).expect_success();
        let await_missing = |file: &str| {
            wait_until("it warns", || agent.warns_of(&format!("{file}: No such file")));
        };
        await_missing("admin.conf");
        let report = lab.balancer.apilb(&["doctor"]).stdout;
        assert!(
            report.lines().any(|it| it.starts_with("warning") && it.contains("anonymous")),
            "{report}"
        );

        // The kubelet's kubeconfig comes before its certificate.
        lab.sandbox.write(
            "admin.conf",
            &kubeconfig(&CLUSTER.replace("ca.crt", "pki/ca.crt"), "tokenFile: token"),
        );
        await_missing("token");
        lab.sandbox.write("token", "secret");
        agent.await_state(backend.address, "unready");
        wait_until("the warning is gone", || !agent.warns_of("anonymous"));
    }
}
