//! The labs' certificates and keys, made once for each process since OpenSSL takes eight runs for them.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    fs,
    io::{self, Write as _},
    net::IpAddr,
    os::unix::fs::{DirBuilderExt as _, OpenOptionsExt as _},
    path::Path,
    process::Command,
    sync::{Mutex, PoisonError},
};

use crate::{Output, lab::CONTROL_PLANE};

/// The name and the content of each file.
type Files = Vec<(OsString, Vec<u8>)>;

/// The files for each list of server addresses.
static MADE: Mutex<BTreeMap<Vec<IpAddr>, Files>> = Mutex::new(BTreeMap::new());

/// Creates `directory` with a CA, a server certificate for `addresses`, and a kubeconfig.
pub(crate) fn write(directory: &Path, addresses: &[IpAddr]) {
    let mut made = MADE.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(files) = made.get(addresses) {
        return restore(directory, files).expect("cannot write the certificates");
    }
    let names = addresses.iter().map(ToString::to_string);
    Output::of(Command::new(CONTROL_PLANE).arg("pki").arg(directory).args(names)).expect_success();
    made.insert(addresses.to_vec(), read(directory).expect("cannot read the certificates"));
}

fn read(directory: &Path) -> io::Result<Files> {
    let file = |entry: fs::DirEntry| Ok((entry.file_name(), fs::read(entry.path())?));
    fs::read_dir(directory)?.map(|entry| file(entry?)).collect()
}

fn restore(directory: &Path, files: &Files) -> io::Result<()> {
    fs::DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
    files.iter().try_for_each(|(name, content)| {
        let mut options = fs::File::options();
        options
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(directory.join(name))?
            .write_all(content)
    })
}
