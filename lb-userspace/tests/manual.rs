//! The manual agrees with itself and with the binary. The cluster test and the scenarios run its guides.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

fn read(name: impl AsRef<Path>) -> String {
    fs::read_to_string(Path::new(ROOT).join(name)).unwrap()
}

fn pages() -> Vec<(PathBuf, String)> {
    let docs = fs::read_dir(format!("{ROOT}/docs")).unwrap().map(|entry| entry.unwrap().path());
    let paths = docs.chain(["README.md", "CONTRIBUTING.md"].map(|name| Path::new(ROOT).join(name)));
    let pages = paths.filter(|path| path.extension().is_some_and(|it| it == "md"));
    pages.map(|path| (path.clone(), read(path))).collect()
}

/// The blocks of code in one language.
fn blocks<'a>(page: &'a str, language: &'a str) -> impl Iterator<Item = &'a str> {
    page.split("```")
        .skip(1)
        .step_by(2)
        .filter_map(move |it| it.strip_prefix(language)?.strip_prefix('\n'))
}

/// The lines of its shell blocks, without comments.
fn commands(page: &str) -> impl Iterator<Item = &str> {
    blocks(page, "sh").flat_map(str::lines).map(|line| line.split('#').next().unwrap().trim())
}

#[test]
fn every_link_leads_somewhere() {
    let anchor = |heading: &str| {
        let kept = heading.trim_start_matches('#').trim().chars();
        let kept = kept.filter(|&it| it.is_alphanumeric() || " -_".contains(it));
        kept.collect::<String>().to_lowercase().replace(' ', "-")
    };
    let mut broken = Vec::new();
    for (path, page) in pages() {
        let links = page.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has_heading =
                || read(&target).lines().any(|it| it.starts_with('#') && anchor(it) == wanted);
            if !target.exists() || !(wanted.is_empty() || has_heading()) {
                broken.push(format!("{}: {link}", path.display()));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}

#[test]
fn every_command_and_config_is_one_that_apilb_takes() {
    let (directory, mut count) = (tempfile::tempdir().unwrap(), 0);
    let mut assert_taken = |arguments: &[&str], quoted: &str| {
        let output = Command::new(env!("CARGO_BIN_EXE_apilb"))
            .args(arguments)
            .current_dir(&directory)
            .output()
            .unwrap();
        assert!(output.status.success(), "{quoted}\n{}", String::from_utf8_lossy(&output.stderr));
        count += 1;
    };
    for (_, page) in pages() {
        for line in
            commands(&page).filter_map(|it| it.trim_start_matches("sudo ").strip_prefix("apilb "))
        {
            let words = line.split(['>', '|']).next().unwrap().split_whitespace();
            // It reads the arguments up to this one, and does nothing else.
            assert_taken(&words.chain(["--help"]).collect::<Vec<_>>(), line);
        }
        for config in blocks(&page, "yaml").filter(|it| it.lines().any(|line| line == "services:"))
        {
            fs::write(directory.path().join("a.yaml"), config).unwrap();
            assert_taken(&["check", "a.yaml"], config);
        }
    }
    assert!(count > 10, "only {count} were found");
}

#[test]
fn the_readmes_steps_are_those_of_the_guides() {
    let guides = ["installation", "kubeadm", "every-node", "juju"]
        .map(|name| read(format!("docs/{name}.md")))
        .concat();
    let readme = read("README.md");
    let steps: Vec<_> =
        commands(&readme).filter(|it| !it.is_empty() && !it.starts_with("cargo xtask")).collect();
    assert!(steps.len() > 6);
    for step in steps {
        assert!(guides.contains(step), "no guide has `{step}`");
    }
}

#[test]
fn the_runbook_has_every_alert() {
    let (alerts, runbook) = (read("deploy/monitoring/alerts.yaml"), read("docs/runbook.md"));
    let names: Vec<_> =
        alerts.lines().filter_map(|line| line.trim().strip_prefix("- alert: ")).collect();
    assert_eq!(names.len(), runbook.matches("`Apilb").count());
    for name in names {
        assert!(runbook.contains(&format!("`{name}`")), "{name}");
    }
}
