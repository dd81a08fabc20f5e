//! Directives and their blocks, with included files in their place.

use std::{iter::Peekable, path::Path, str::Chars};

use anyhow::{Context as _, Result, bail, ensure};

use crate::config::input::{Input, MAX_BYTES};

/// Of blocks and included files together.
const MAX_DEPTH: usize = 32;
const MAX_FILES: usize = 4096;

pub(super) struct Directive {
    pub place: String,
    pub words: Vec<String>,
    pub block: Vec<Directive>,
}

impl Directive {
    pub(super) fn name(&self) -> &str {
        &self.words[0]
    }

    pub(super) fn words(&self) -> Vec<&str> {
        self.words.iter().map(String::as_str).collect()
    }
}

/// An `include` stays only where its files cannot be read.
pub(super) fn parse(text: &str, directory: &Path) -> Result<Vec<Directive>> {
    Source::new(text, "").block(&mut Includes { directory, files: 0, bytes: 0 }, 0, false)
}

struct Includes<'a> {
    directory: &'a Path,
    files: usize,
    bytes: u64,
}

impl Includes<'_> {
    fn read(&mut self, pattern: &str, depth: usize) -> Result<Option<Vec<Directive>>> {
        let path = self.directory.join(pattern);
        let is_pattern = pattern.contains(['*', '?', '[']);
        // A pattern may match nothing, but a missing directory means that the config is another machine's.
        let found = glob::glob(&path.to_string_lossy())
            .ok()
            .filter(|_| path.parent().is_some_and(Path::is_dir));
        let paths = if is_pattern {
            found.and_then(|found| found.collect::<Result<Vec<_>, _>>().ok())
        } else {
            Some(vec![path])
        };
        let Some(paths) = paths else { return Ok(None) };
        let mut all = Vec::new();
        for path in paths {
            let Ok(Input { text, name, .. }) = Input::read_file(&path) else { return Ok(None) };
            (self.files, self.bytes) = (self.files + 1, self.bytes + text.len() as u64);
            ensure!(self.files <= MAX_FILES && self.bytes <= MAX_BYTES, "it includes too much");
            all.extend(
                Source::new(text.trim_start_matches('\u{feff}'), &format!("{name}: ")).block(
                    self,
                    depth + 1,
                    false,
                )?,
            );
        }
        Ok(Some(all))
    }
}

enum Token {
    Word(String),
    Mark(char),
}

struct Source<'a> {
    letters: Peekable<Chars<'a>>,
    file: &'a str,
    line: usize,
}

impl<'a> Source<'a> {
    fn new(text: &'a str, file: &'a str) -> Self {
        Self { letters: text.chars().peekable(), file, line: 1 }
    }

    fn place(&self) -> String {
        format!("{}line {}", self.file, self.line)
    }

    fn next_if(&mut self, wanted: impl Fn(char) -> bool) -> Option<char> {
        self.letters
            .next_if(|&letter| wanted(letter))
            .inspect(|&letter| self.line += usize::from(letter == '\n'))
    }

    fn token(&mut self) -> Result<Option<Token>> {
        while let Some(skipped) = self.next_if(|letter| letter.is_whitespace() || letter == '#') {
            while skipped == '#' && self.next_if(|letter| letter != '\n').is_some() {}
        }
        if let Some(mark) = self.next_if(|letter| ";{}".contains(letter)) {
            return Ok(Some(Token::Mark(mark)));
        }
        let (mut word, quote) = (String::new(), self.next_if(|letter| "\"'".contains(letter)));
        loop {
            // A brace after a dollar sign belongs to a variable.
            let is_open = word.ends_with('$');
            let goes_on = |letter: char| {
                quote.map_or(
                    !letter.is_whitespace() && letter != ';' && (letter != '{' || is_open),
                    |quote| letter != quote,
                )
            };
            match self.next_if(goes_on) {
                Some('\\') => word.extend(self.next_if(|_| true)),
                Some(letter) => word.push(letter),
                None => break,
            }
        }
        if quote.is_some() {
            self.next_if(|_| true)
                .with_context(|| format!("{}: a quote is not closed", self.place()))?;
        }
        Ok((quote.is_some() || !word.is_empty()).then_some(Token::Word(word)))
    }

    fn block(
        &mut self,
        includes: &mut Includes,
        depth: usize,
        is_braced: bool,
    ) -> Result<Vec<Directive>> {
        ensure!(depth <= MAX_DEPTH, "{}: blocks and includes are nested too deeply", self.place());
        let (mut directives, mut words, mut place) = (Vec::new(), Vec::new(), String::new());
        loop {
            let block = match self.token()? {
                Some(Token::Word(word)) => {
                    if words.is_empty() {
                        place = self.place();
                    }
                    words.push(word);
                    continue;
                }
                Some(Token::Mark('{')) if !words.is_empty() => {
                    self.block(includes, depth + 1, true)?
                }
                Some(Token::Mark(';')) if !words.is_empty() => Vec::new(),
                Some(Token::Mark('}')) if words.is_empty() && is_braced => return Ok(directives),
                None if words.is_empty() && !is_braced => return Ok(directives),
                Some(Token::Mark(mark)) => bail!("{}: unexpected `{mark}`", self.place()),
                None => bail!(
                    "{}: a `;` or a `}}` is missing, or this is neither HAProxy's config nor nginx's",
                    self.place()
                ),
            };
            let directive =
                Directive { place: place.clone(), words: std::mem::take(&mut words), block };
            match directive.words()[..] {
                ["include", pattern] => match includes.read(pattern, depth)? {
                    Some(found) => directives.extend(found),
                    None => directives.push(directive),
                },
                _ => directives.push(directive),
            }
        }
    }
}
