//! Files that block, as on a network filesystem whose server is gone.

use std::{
    fs::{self, File},
    io::{Read as _, Write as _},
    os::unix::fs::OpenOptionsExt as _,
    path::{Path, PathBuf},
};

use nix::{sys::stat::Mode, unistd::mkfifo};
use testbed::{Process, wait_until};

/// Opens both ends, so that the agent's `open` returns, and its `read` or `write` blocks.
fn create(path: &Path) -> File {
    mkfifo(path, Mode::S_IRWXU).unwrap();
    File::options().read(true).write(true).custom_flags(libc::O_NONBLOCK).open(path).unwrap()
}

/// A FIFO in the place of a file.
pub(crate) struct BlockedFile {
    path: PathBuf,
    content: Vec<u8>,
    pipe: File,
}

impl BlockedFile {
    pub(crate) fn new(path: PathBuf) -> Self {
        let (content, draft) = (fs::read(&path).unwrap(), path.with_extension("fifo"));
        let pipe = create(&draft);
        fs::rename(draft, &path).unwrap();
        Self { path, content, pipe }
    }

    #[track_caller]
    pub(crate) fn await_reader(&self, agent: &Process) {
        wait_until(&format!("the agent reads {}", self.path.display()), || {
            let mut open = fs::read_dir(format!("/proc/{}/fd", agent.id())).unwrap().flatten();
            open.any(|entry| fs::read_link(entry.path()).is_ok_and(|target| target == self.path))
        });
    }

    /// Puts the file back, and gives its content to the reader that waits.
    pub(crate) fn release(mut self) {
        let draft = self.path.with_extension("new");
        fs::write(&draft, &self.content).and_then(|()| fs::rename(draft, &self.path)).unwrap();
        self.pipe.write_all(&self.content).unwrap();
    }
}

/// A pipe for the agent's log, whose reader can fall behind.
pub(crate) struct LogPipe(File);

impl LogPipe {
    pub(crate) fn new(path: &Path) -> Self {
        Self(create(path))
    }

    /// Leaves no room for even one byte.
    pub(crate) fn fill(&mut self) {
        while self.0.write(b"\n").is_ok() {}
    }

    /// Reads until the log has said `text`.
    #[track_caller]
    pub(crate) fn await_text(&mut self, text: &str) {
        let mut log = Vec::new();
        wait_until(&format!("the log says {text:?}"), || {
            // It ends with `WouldBlock`, and keeps what it has read.
            let _ = self.0.read_to_end(&mut log);
            String::from_utf8_lossy(&log).contains(text)
        });
    }
}
