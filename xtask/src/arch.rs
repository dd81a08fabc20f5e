//! The architectures that apilb is packaged for, and their names.

use std::{env, fmt, fs::File, io::Read as _, path::Path};

use anyhow::{Context as _, Result, bail};

/// Displays as Debian and Juju name it.
#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub(crate) enum Arch {
    Amd64,
    Arm64,
}

impl Arch {
    /// This machine's.
    pub(crate) fn host() -> Result<Self> {
        let found = [Self::Amd64, Self::Arm64].into_iter().find(|arch| arch.is_host());
        found.with_context(|| format!("there is no package for {}", env::consts::ARCH))
    }

    /// The one that a program was built for.
    pub(crate) fn of(binary: &Path) -> Result<Self> {
        let mut header = [0; 20];
        File::open(binary)
            .and_then(|mut file| file.read_exact(&mut header))
            .with_context(|| format!("cannot read {}", binary.display()))?;
        // The last two bytes are `e_machine`.
        Ok(match header {
            [0x7f, b'E', b'L', b'F', .., 62, 0] => Self::Amd64,
            [0x7f, b'E', b'L', b'F', .., 183, 0] => Self::Arm64,
            _ => bail!("{} is no program for amd64 or arm64", binary.display()),
        })
    }

    pub(crate) fn is_host(self) -> bool {
        self.cpu() == env::consts::ARCH
    }

    /// As Rust, QEMU and `uname -m` name it.
    pub(crate) fn cpu(self) -> &'static str {
        match self {
            Self::Amd64 => "x86_64",
            Self::Arm64 => "aarch64",
        }
    }

    /// Where its programs expect the dynamic loader, below the root.
    pub(crate) fn loader(self) -> &'static str {
        match self {
            Self::Amd64 => "lib64/ld-linux-x86-64.so.2",
            Self::Arm64 => "lib/ld-linux-aarch64.so.1",
        }
    }

    /// The GNU triplet, which names Debian's library directories and cross tools.
    pub(crate) fn triplet(self) -> String {
        format!("{}-linux-gnu", self.cpu())
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(match self {
            Self::Amd64 => "amd64",
            Self::Arm64 => "arm64",
        })
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_program_tells_its_architecture() {
        assert_eq!(Arch::of(&env::current_exe().unwrap()).unwrap(), Arch::host().unwrap());

        let file = tempfile::NamedTempFile::new().unwrap();
        let of = |start: &[u8], machine: u16| {
            fs::write(&file, [start, &[0; 14], &machine.to_le_bytes()].concat()).unwrap();
            Arch::of(file.path()).ok()
        };
        assert_eq!(of(b"\x7fELF", 183), Some(Arch::Arm64));
        assert_eq!(of(b"\x7fELF", 243), None, "RISC-V");
        assert_eq!(of(b"#!/b", 183), None);
    }
}
