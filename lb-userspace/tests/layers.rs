//! Imports go only downward.
//!
//! Each crate's top-level modules are in layers. A module may use the layers below its own, and its
//! own layer as long as that makes no cycle. The check reads the sources, so it also covers the eBPF
//! crate, which does not compile for the host.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

/// The top-level modules of each layer, lowest first. The crate's root may use them all.
type Layers<'a> = &'a [&'a [&'a str]];

/// Each source file's text, by its path below `src` without `.rs`.
type Sources = BTreeMap<String, String>;

#[test]
fn the_ebpf_programs_import_only_downward() {
    assert_layered(
        "lb-ebpf/src",
        &[&["sys"], &["packet"], &["conntrack", "select", "observe"], &["pipeline"], &["programs"]],
    );
}

#[test]
fn the_agent_imports_only_downward() {
    assert_layered(
        "lb-userspace/src",
        &[
            &["config", "error", "worker"],
            &["host", "https", "model"],
            &["plan"],
            &["api", "datapath", "discovery", "health", "replication", "store"],
            &["agent", "doctor", "import", "juju", "vip"],
            &["cli"],
        ],
    );
}

#[test]
fn only_the_datapath_uses_aya() {
    let uses_aya = |text: &str| tokens(text).iter().any(|token| token.starts_with("aya"));
    let mut users = sources_in("lb-userspace/src");
    users.retain(|_, text| uses_aya(text));
    let (inside, outside): (Vec<_>, Vec<_>) =
        users.into_keys().partition(|file| file.starts_with("datapath/"));
    assert!(!inside.is_empty() && outside.is_empty(), "{outside:?} use aya");
}

fn assert_layered(directory: &str, layers: Layers) {
    let faults = faults(&sources_in(directory), layers);
    assert!(faults.is_empty(), "in {directory}:\n{}", faults.join("\n"));
}

fn sources_in(directory: &str) -> Sources {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(directory);
    let mut sources = Sources::new();
    read_sources(&root, "", &mut sources);
    sources
}

fn read_sources(directory: &Path, prefix: &str, sources: &mut Sources) {
    for entry in fs::read_dir(directory).unwrap() {
        let path = entry.unwrap().path();
        let name = format!("{prefix}{}", path.file_name().unwrap().to_str().unwrap());
        // Each file in `bin` is a crate of its own.
        if path.is_dir() && name != "bin" {
            read_sources(&path, &format!("{name}/"), sources);
        } else if let Some(name) = name.strip_suffix(".rs") {
            sources.insert(name.to_owned(), fs::read_to_string(path).unwrap());
        }
    }
}

/// One line for each breach of the layers.
fn faults(sources: &Sources, layers: Layers) -> Vec<String> {
    let layer_of = |module: &str| layers.iter().position(|layer| layer.contains(&module));
    let mut faults = BTreeSet::new();
    let mut sideways = BTreeMap::<_, BTreeSet<_>>::new();
    for (file, text) in sources.iter().filter(|(file, _)| *file != "main" && *file != "lib") {
        let path: Vec<_> = file.trim_end_matches("/mod").split('/').collect();
        let module = path[0];
        let Some(layer) = layer_of(module) else {
            faults.insert(format!("{module} is in no layer"));
            continue;
        };
        let edges = sideways.entry(module).or_default();
        for used in used_modules(&tokens(text), path.len()) {
            match layer_of(used) {
                None => {
                    faults.insert(format!("{file}.rs uses crate::{used}, which is in no layer"))
                }
                Some(other) if other > layer => {
                    faults.insert(format!("{file}.rs uses {used}, which is in a higher layer"))
                }
                Some(other) => other == layer && used != module && edges.insert(used),
            };
        }
    }
    for module in layers.concat() {
        if !sideways.contains_key(module) {
            faults.insert(format!("{module} is in a layer, but has no source"));
        } else if is_in_cycle(module, &sideways) {
            faults.insert(format!("{module} is in an import cycle within its layer"));
        }
    }
    faults.into_iter().collect()
}

fn is_in_cycle(module: &str, edges: &BTreeMap<&str, BTreeSet<&str>>) -> bool {
    let (mut reached, mut pending) = (BTreeSet::new(), vec![module]);
    while let Some(from) = pending.pop() {
        pending.extend(edges.get(from).into_iter().flatten().filter(|&&to| reached.insert(to)));
    }
    reached.contains(module)
}

/// The first name of each path that starts at the crate's root, in a file `depth` modules below it.
fn used_modules<'a>(tokens: &[&'a str], depth: usize) -> Vec<&'a str> {
    let mut used = Vec::new();
    // For each open brace, whether it is the body of an inline module.
    let mut braces = Vec::new();
    for at in 0..tokens.len() {
        let before = &tokens[..at];
        match tokens[at..] {
            ["{", ..] => braces.push(matches!(before, [.., "mod", _])),
            ["}", ..] => drop(braces.pop()),
            ["crate", "::", ref rest @ ..] => follow(rest, 0, &mut used),
            ["super", "::", ..] if !matches!(before, [.., "super", "::"]) => {
                let inline = braces.iter().filter(|&&is_module| is_module).count();
                follow(&tokens[at..], depth + inline, &mut used);
            }
            _ => {}
        }
    }
    used
}

/// Follows a path or a `use` tree from a module `depth` below the root, and notes its names at the root.
fn follow<'a>(tokens: &[&'a str], depth: usize, used: &mut Vec<&'a str>) {
    match *tokens {
        ["super", "::", ref rest @ ..] => follow(rest, depth.saturating_sub(1), used),
        ["{", ..] => {
            let mut open = 0;
            for (at, &token) in tokens.iter().enumerate() {
                open += i32::from(token == "{") - i32::from(token == "}");
                match (open, token) {
                    (0, _) => break,
                    (1, "{" | ",") => follow(&tokens[at + 1..], depth, used),
                    _ => {}
                }
            }
        }
        [name, ..] if depth == 0 && name != "}" => used.push(name),
        _ => {}
    }
}

/// The words and punctuation of Rust source, without its comments and literals.
fn tokens(mut text: &str) -> Vec<&str> {
    let mut tokens = Vec::new();
    while let Some(first) = text.chars().next() {
        let skipped = comment_or_literal(text);
        let word = text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(text.len());
        let symbol = if text.starts_with("::") { 2 } else { first.len_utf8() };
        let (token, rest) = text.split_at(skipped.unwrap_or(word.max(symbol)));
        if skipped.is_none() && !first.is_whitespace() {
            tokens.push(token);
        }
        text = rest;
    }
    tokens
}

/// The length of the comment, string or character at the start of `text`, if there is one.
fn comment_or_literal(text: &str) -> Option<usize> {
    let through = |from: usize, end: &str| {
        Some(text[from..].find(end).map_or(text.len(), |at| from + at + end.len()))
    };
    if let Some(raw) = text.strip_prefix("br").or(text.strip_prefix('r'))
        && let Some(body) = raw.trim_start_matches('#').strip_prefix('"')
    {
        let hashes = &raw[..raw.len() - body.len() - 1];
        return through(text.len() - body.len(), &format!("\"{hashes}"));
    }
    match *text.chars().take(3).collect::<Vec<_>>() {
        ['/', '/', ..] => through(2, "\n"),
        ['/', '*', ..] => through(2, "*/"),
        ['\'', '\\', _] => through(3, "'"),
        ['\'', character, '\''] => Some(character.len_utf8() + 2),
        ['"', ..] => {
            let mut is_escaped = true;
            let end = text.find(|c| {
                let is_end = c == '"' && !is_escaped;
                is_escaped = c == '\\' && !is_escaped;
                is_end
            });
            end.map(|at| at + 1)
        }
        _ => None,
    }
}

/// The faults of a crate that has these files, and else only empty modules.
fn faults_of(files: &[(&str, &str)]) -> Vec<String> {
    let layers: Layers = &[&["low"], &["a", "b", "c"], &["high"]];
    let empty = layers.concat().into_iter().map(|module| (module, ""));
    let files = empty.chain(files.iter().copied());
    faults(&files.map(|(file, text)| (file.to_owned(), text.to_owned())).collect(), layers)
}

#[test]
fn the_check_finds_an_upward_path_in_each_form() {
    for (file, text) in [
        ("a", "use crate::high;"),
        ("a", "use crate::{low::{x, y}, high::{self, z}};"),
        ("a", "use crate::{\n    low,\n    high,\n};"),
        ("a", "fn f<'x>() { g('\"', \"\\\\\", r#\"\"\"#, crate::high::X) }"),
        ("a", "macro_rules! m { () => { $crate::high::f() } }"),
        ("a", "use super::high;"),
        ("a/mod", "use super::{low, high::X};"),
        ("a/inner", "use super::super::high;"),
        ("a/inner", "use super::{x, super::high};"),
        ("a", "mod tests { use super::super::high; }"),
        ("a", "mod tests { const C: char = '{'; } use super::high;"),
    ] {
        let expected = format!("{file}.rs uses high, which is in a higher layer");
        assert_eq!(faults_of(&[(file, text)]), [expected], "{text}");
    }
}

#[test]
fn the_check_allows_what_goes_downward_or_is_no_path() {
    let files = [
        ("main", "use crate::high;"),
        ("a", "use crate::{b, low::{high, x}}; pub(crate) fn f() {} // crate::high"),
        ("a/inner", "use super::high; const S: &str = \"\\\" crate::high\";"),
        ("b", "use crate::c; mod tests { use super::*; use super::high; }"),
    ];
    assert_eq!(faults_of(&files), [""; 0]);
}

#[test]
fn the_check_finds_a_cycle_and_a_gap_in_the_table() {
    let cycle = [("a", "use crate::b;"), ("b/x", "use crate::c;"), ("c", "use crate::b;")];
    let expected = ["b", "c"].map(|name| format!("{name} is in an import cycle within its layer"));
    assert_eq!(faults_of(&cycle), expected);
    assert_eq!(
        faults_of(&[("new/mod", ""), ("a", "use crate::Reexport;")]),
        ["a.rs uses crate::Reexport, which is in no layer", "new is in no layer"]
    );
    assert_eq!(faults(&Sources::new(), &[&["gone"]]), ["gone is in a layer, but has no source"]);
}
