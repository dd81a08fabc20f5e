//! Whether keepalived would give up its VIP when the old proxy stops.

mod script;
mod syntax;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    env, fs,
    net::SocketAddr,
    os::unix::fs::MetadataExt as _,
    path::{self, Path, PathBuf},
};

use script::{Dependency, Proxy};
use syntax::{Config, Root, Statement};

use super::{
    Finding, Survey, clients,
    processes::{KEEPALIVED as CHECK, Process},
};
use crate::{
    host::{
        Route,
        machine::{Machine, Socket},
    },
    store::DEFAULT_STATE_DIR,
};

/// Where a distribution's keepalived looks, and one that was built from source.
const DEFAULT_FILES: [&str; 2] =
    ["/etc/keepalived/keepalived.conf", "/usr/local/etc/keepalived/keepalived.conf"];
/// The unit of keepalived, and its drop-ins.
const UNIT_FILES: [&str; 2] =
    ["/etc/systemd/system/keepalived.service", "/etc/systemd/system/keepalived.service.d/*.conf"];
const THEN_RELOAD: &str = "reload keepalived once apilb is ready, and only then stop the proxy";

pub(super) fn check(
    survey: &Survey,
    machine: &Machine,
    processes: &[Process],
    state_dir: &Path,
) -> Vec<Finding> {
    let proxies = || processes.iter().filter(|process| process.is_proxy());
    let is_frontend = |address: SocketAddr| {
        clients::obstacle(survey, address, address.ip(), Some(Route::Local)).is_none()
    };
    let proxy = Proxy {
        pids: proxies().map(|process| process.id).collect(),
        listeners: proxies()
            .flat_map(|it| it.sockets(machine))
            .filter_map(Socket::listener)
            .collect(),
        is_frontend: &is_frontend,
    };
    // Its processes have one command line, and so one file.
    let running = processes.iter().filter(|process| process.program == CHECK);
    let mut files: BTreeMap<_, _> = running.filter_map(file_of).collect();
    if files.is_empty() && Path::new(DEFAULT_FILES[0]).exists() {
        files.insert(DEFAULT_FILES[0].into(), Root("/".into()));
    }
    let mut findings = Vec::new();
    for (file, root) in &files {
        findings.extend(examine(root, file, &proxy, &ready_command(root, state_dir)));
    }
    if !files.is_empty() {
        findings.extend(unit_ties(&Root("/".into())));
    }
    findings
}

fn file_of(keepalived: &Process) -> Option<(PathBuf, Root)> {
    let root = Root(keepalived.path("root"));
    let default = || DEFAULT_FILES.into_iter().find(|file| root.read(file.as_ref()).is_ok());
    let file = file_argument(&keepalived.arguments).or_else(default).unwrap_or(DEFAULT_FILES[0]);
    Some((fs::read_link(keepalived.path("cwd")).ok()?.join(file), root))
}

/// The value of `--use-file`, or of `-f`, which may follow other letters.
fn file_argument(arguments: &[String]) -> Option<&str> {
    let mut arguments = arguments.iter().map(String::as_str);
    while let Some(argument) = arguments.next() {
        let short = || {
            let (flags, value) = argument.strip_prefix('-')?.split_once('f')?;
            flags.chars().all(|flag| "nlDdPCBRVIXxAaemG".contains(flag)).then_some(value)
        };
        match argument.strip_prefix("--use-file").or_else(short) {
            Some("") => return arguments.next(),
            Some(value) => return Some(value.trim_start_matches('=')),
            None => {}
        }
    }
    None
}

/// What keepalived should run instead.
fn ready_command(root: &Root, state_dir: &Path) -> String {
    let identity = |path: &Path| fs::metadata(path).map(|it| (it.dev(), it.ino())).ok();
    // A container has neither our binary nor our socket.
    if identity(&root.0) != identity(Path::new("/")) {
        return "/usr/bin/curl -sf http://ADDRESS-OF-METRICS/readyz".to_owned();
    }
    let program = env::current_exe().unwrap_or("/usr/bin/apilb".into());
    let state_dir = path::absolute(state_dir).ok().filter(|it| it != Path::new(DEFAULT_STATE_DIR));
    let option = state_dir.map(|it| format!(" --state-dir {}", it.display())).unwrap_or_default();
    format!("{} ready{option}", program.display())
}

/// A script's text is never quoted, since it may have a token.
fn examine(root: &Root, file: &Path, proxy: &Proxy, ready: &str) -> Vec<Finding> {
    let config = Config::read(root, file);
    let unread = |file| Finding::note(CHECK, format!("cannot read {file}"), "run it as root");
    let mut findings: Vec<_> = config.unread.iter().map(unread).collect();
    let lines = format!(
        "the lines `script \"{ready}\"`, `user root`, `interval 1`, `timeout 3` and `fall 5`"
    );
    for name in tracked(&config, "track_script").into_keys() {
        findings.extend(examine_script(&config, root, name, proxy, &lines));
    }
    for (name, usage) in tracked(&config, "track_process") {
        let Some(process) = config.setting(&["vrrp_track_process", name], "process") else {
            continue;
        };
        findings.extend(process.words.iter().find_map(|it| script::proxy_name(it)).map(|proxy| {
            Finding::warning(
                CHECK,
                format!("keepalived may give up its VIP when {proxy} stops: `{name}` at {} tracks that process", process.place),
                format!("add a `vrrp_script apilb` with {lines}, and replace the `track_process` around {} with a `track_script` that lists `apilb`; {THEN_RELOAD}", usage.place),
            )
        }));
    }
    for (name, usage) in tracked(&config, "track_file").into_iter().filter(|_| proxy.runs()) {
        findings.push(Finding::note(
            CHECK,
            format!("keepalived tracks the file `{name}` at {}", usage.place),
            "see that whatever writes it does not depend on the proxy",
        ));
    }
    if findings.is_empty() {
        let message = format!("nothing that {} tracks depends on a proxy", file.display());
        findings.push(Finding::ok(CHECK, message));
    }
    findings
}

/// The names in the blocks of this kind, each with a statement that has it.
fn tracked<'a>(config: &'a Config, kind: &str) -> BTreeMap<&'a str, &'a Statement> {
    // At the top level, `track_file NAME` is a definition.
    let usages = config.statements.iter().filter(|statement| statement.block == [kind]);
    usages.map(|usage| (&*usage.words[0], usage)).collect()
}

fn examine_script(
    config: &Config,
    root: &Root,
    name: &str,
    proxy: &Proxy,
    lines: &str,
) -> Option<Finding> {
    let Statement { place, words, .. } = config.setting(&["vrrp_script", name], "script")?;
    let replace = format!(
        "in `vrrp_script {name}`, put {lines} in place of {place} and of any with the same keyword; {THEN_RELOAD}"
    );
    match script::dependency(&words[1..].join(" "), root, proxy) {
        Dependency::OnProxy(reason) => Some(Finding::warning(
            CHECK,
            format!("keepalived may give up its VIP when the proxy stops: the script `{name}` at {place} {reason}"),
            replace,
        )),
        Dependency::OnFrontend(frontend) => Some(Finding::note(
            CHECK,
            format!("keepalived's script `{name}` at {place} connects to the proxy at {frontend}, so the VIP stays only if apilb runs before the proxy stops"),
            replace,
        )),
        Dependency::Unknown => proxy.runs().then(|| Finding::note(
            CHECK,
            format!("cannot tell whether keepalived's script `{name}` at {place} depends on the proxy"),
            format!("if it does, then {replace}"),
        )),
        Dependency::OnApilb => {
            let user = script_user(config, root, name).filter(|user| *user != "root")?;
            Some(Finding::warning(
                CHECK,
                format!("keepalived runs the script `{name}` at {place} as {user}, and `apilb ready` needs root"),
                format!("add the line `user root` to `vrrp_script {name}`, and reload keepalived"),
            ))
        }
    }
}

fn script_user<'a>(config: &'a Config, root: &Root, name: &str) -> Option<&'a str> {
    const DEFAULT: &str = "keepalived_script";
    let own = config.setting(&["vrrp_script", name], "user");
    let named = own.or(config.setting(&["global_defs"], "script_user")).map(|it| &*it.words[1]);
    named.or_else(|| {
        let users = root.read("/etc/passwd".as_ref()).ok()?;
        users.lines().any(|user| user.split(':').next() == Some(DEFAULT)).then_some(DEFAULT)
    })
}

/// The lines by which systemd would stop keepalived together with the proxy.
fn unit_ties(root: &Root) -> Vec<Finding> {
    let mut findings = Vec::new();
    for file in UNIT_FILES.iter().flat_map(|pattern| root.glob(pattern.as_ref())) {
        for (number, line) in (1..).zip(root.read(&file).unwrap_or_default().lines()) {
            if let Some((key, units)) = line.split_once('=')
                && ["BindsTo", "PartOf", "Requires", "Requisite"].contains(&key.trim())
                && let Some(proxy) = script::proxy_name(units)
            {
                findings.push(Finding::warning(
                    CHECK,
                    format!(
                        "systemd stops keepalived together with {proxy}, and the VIP goes with it"
                    ),
                    format!(
                        "remove {proxy} from {}:{number}, and run `systemctl daemon-reload`",
                        file.display()
                    ),
                ));
            }
        }
    }
    findings
}
