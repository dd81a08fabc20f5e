//! The statements of a `keepalived.conf`, with included files in their place.

use std::{
    cmp::Reverse,
    fs::File,
    io::{self, Read as _},
    path::{Path, PathBuf},
};

/// Upper bound on the files of one config, which also ends an include that includes itself.
const MAX_FILES: usize = 256;
/// Upper bound on what is read of a config or a script, and on a line with its parameters filled in.
const MAX_BYTES: usize = 1 << 20;
const INCLUDES: [&str; 6] = ["include", "includer", "includem", "includew", "includeb", "includea"];

/// The directory that a process has for `/`. A keepalived in a pod has its own.
pub(super) struct Root(pub PathBuf);

impl Root {
    fn resolve(&self, path: &Path) -> PathBuf {
        self.0.join(path.strip_prefix("/").unwrap_or(path))
    }

    /// Only a regular file is read, since a pipe or a device could block.
    pub(super) fn read(&self, path: &Path) -> io::Result<String> {
        let (path, mut bytes) = (self.resolve(path), Vec::new());
        if path.metadata()?.is_file() {
            File::open(path)?.take(MAX_BYTES as u64).read_to_end(&mut bytes)?;
        }
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }

    pub(super) fn glob(&self, pattern: &Path) -> Vec<PathBuf> {
        let found = glob::glob(&self.resolve(pattern).to_string_lossy()).into_iter().flatten();
        let inside = |path: PathBuf| Some(Path::new("/").join(path.strip_prefix(&self.0).ok()?));
        found.flatten().filter_map(inside).collect()
    }
}

pub(super) struct Statement {
    /// The file and the line.
    pub place: String,
    pub words: Vec<String>,
    /// The heading of the innermost block around it.
    pub block: Vec<String>,
}

#[derive(Default)]
pub(super) struct Config {
    pub statements: Vec<Statement>,
    /// The files that could not be read, and why.
    pub unread: Vec<String>,
    open_blocks: Vec<Vec<String>>,
    /// Each `$NAME=value`, with the longest name first.
    parameters: Vec<(String, String)>,
    files: usize,
}

impl Config {
    pub(super) fn read(root: &Root, path: &Path) -> Self {
        let mut this = Self::default();
        this.include(root, path);
        this
    }

    /// The statements of the blocks whose heading starts so.
    pub(super) fn within(&self, heading: &[&str]) -> impl Iterator<Item = &Statement> {
        self.statements.iter().filter(move |it| it.block.iter().take(heading.len()).eq(heading))
    }

    /// The last statement with this keyword in such a block.
    pub(super) fn setting(&self, heading: &[&str], keyword: &str) -> Option<&Statement> {
        self.within(heading).filter(|it| it.words[0] == keyword && it.words.len() > 1).last()
    }

    fn include(&mut self, root: &Root, path: &Path) {
        self.files += 1;
        let text = match root.read(path) {
            _ if self.files > MAX_FILES => return,
            Ok(text) => text,
            Err(error) => return self.unread.push(format!("{}: {error}", path.display())),
        };
        for (number, line) in (1..).zip(text.lines().map(str::trim)) {
            // A line for one node only may be for this one.
            let conditional = line.strip_prefix('@').and_then(|it| it.split_once([' ', '\t']));
            let line = conditional.map_or(line, |(_, rest)| rest.trim());
            let definition = line.strip_prefix('$').and_then(|it| it.split_once('='));
            if let Some((name, value)) = definition.filter(|(name, _)| !name.contains(' ')) {
                self.parameters.insert(0, (name.to_owned(), self.substitute(value)));
                self.parameters.sort_by_key(|(name, _)| Reverse(name.len()));
                continue;
            }
            match &words(&self.substitute(line))[..] {
                [keyword, pattern] if INCLUDES.contains(&&**keyword) => {
                    for file in root.glob(&path.with_file_name("").join(pattern)) {
                        self.include(root, &file);
                    }
                }
                words => self.add(&format!("{}:{number}", path.display()), words),
            }
        }
    }

    fn substitute(&self, line: &str) -> String {
        let mut line = line.to_owned();
        for (name, value) in &self.parameters {
            if line.matches('$').count() * value.len() <= MAX_BYTES {
                line = line.replace(&format!("${{{name}}}"), value);
                line = line.replace(&format!("${name}"), value);
            }
        }
        line
    }

    fn add(&mut self, place: &str, words: &[String]) {
        for part in words.split_inclusive(|word| word == "{" || word == "}") {
            let brace = part.last().filter(|word| *word == "{" || *word == "}");
            let words = part[..part.len() - usize::from(brace.is_some())].to_vec();
            if !words.is_empty() {
                let block = self.open_blocks.last().cloned().unwrap_or_default();
                self.statements.push(Statement { place: place.to_owned(), words, block });
            }
            match brace.map(String::as_str) {
                // The heading may be on the line before.
                Some("{") => {
                    let heading = self.statements.last().map(|it| it.words.clone());
                    self.open_blocks.push(heading.unwrap_or_default());
                }
                Some(_) => drop(self.open_blocks.pop()),
                None => {}
            }
        }
    }
}

/// What is between double quotes is one word, and has no comment.
fn words(line: &str) -> Vec<String> {
    let mut words = Vec::new();
    for (index, part) in line.split('"').enumerate() {
        if index % 2 == 1 {
            words.push(part.to_owned());
            continue;
        }
        let code = part.split(['#', '!']).next().unwrap_or_default();
        let spaced = code.replace('{', " { ").replace('}', " } ");
        words.extend(spaced.split_whitespace().map(str::to_owned));
        if code.len() < part.len() {
            break;
        }
    }
    words
}
